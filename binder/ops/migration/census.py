"""The one count that a migration needs and AMQP cannot give."""

from urllib.parse import quote

from binder.ops.management import Management


class Census(Management):
    def unacked(self, queue: str) -> int:
        """A few seconds old, and 0 where the broker keeps no statistics."""
        return int(self._get(f"queues/{self._host}/{quote(queue, safe='')}").get("messages_unacknowledged") or 0)
