"""The file that `purge --save` writes: a line of JSON for each entry, with its properties as AMQP encodes them."""

import json
import os
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from binder.errors import BinderError, ConfigurationError, InvalidPayloadError
from binder.ops.dead_letters.entries import Entry
from binder.wire.envelope import Delivery
from binder.wire.properties import Properties

_FORMAT = "binder-dead-letter/1"
_OPENING = json.dumps({"format": _FORMAT})[:-1].encode()


class Archive:
    def __init__(self, path: Path, queue: str) -> None:
        self._path = path
        self._queue = queue

    def create(self) -> None:
        """Never over another file, which may be the only copy of an earlier purge. Bodies may hold secrets."""
        try:
            self._path.touch(0o600, exist_ok=False)
            if os.name == "posix":  # The name must survive a power cut as well.
                folder = os.open(self._path.parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
        except OSError as error:
            raise ConfigurationError(f"cannot create {self._path}: {error.strerror}") from None

    def add(self, entries: Iterable[Entry]) -> None:
        """Returns once they are on the disk."""
        try:
            with self._path.open("a", encoding="ascii", newline="\n") as file:
                file.writelines(self._line(entry.delivery) for entry in entries)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise BinderError(f"cannot write to {self._path}: {error.strerror}. The rest are in the queue") from None

    def _line(self, delivery: Delivery) -> str:
        fields = {
            "format": _FORMAT,
            "queue": self._queue,
            "exchange": delivery.exchange,
            "routing_key": delivery.routing_key,
            "properties": b64encode(delivery.properties).decode(),
            "body": b64encode(delivery.body).decode(),
        }
        return json.dumps(fields) + "\n"


def read(path: Path, queue: str | None = None) -> Iterator[Entry]:
    """If `queue` is given, the entries must have been saved from it."""
    with _reading(path) as lines:
        for number, line in enumerate(lines, 1):
            try:
                source, entry = _parse(line, number)
            except ValueError, TypeError, LookupError, RecursionError, struct.error, InvalidPayloadError:
                if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                    return  # The purge was killed in this line, and so had not yet removed the entry.
                raise ConfigurationError(f"{path}:{number} is not an entry that `purge --save` wrote") from None
            if queue not in (None, source):
                raise ConfigurationError(f"{path}:{number} was saved from {source!r}, not from {queue!r}")
            yield entry


@contextmanager
def _reading(path: Path) -> Iterator[Iterable[bytes]]:
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise ConfigurationError(f"{path} must be a regular file, as it is checked before it is replayed")
            yield file
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None


def _parse(line: bytes, number: int) -> tuple[str, Entry]:
    match json.loads(line):
        case {"queue": str(queue), "exchange": str(exchange), "routing_key": str(key)} as fields if (
            fields["format"] == _FORMAT
        ):
            properties, body = (b64decode(fields[name], validate=True) for name in ("properties", "body"))
            Properties.decode(properties).encode()  # No broker has vouched for these bytes.
            return queue, Entry(Delivery(number, False, exchange, key, properties, body))
    raise ValueError("a field is missing")
