"""How a request's final failure travels back to its caller."""

from binder.errors import RequestFailedError
from binder.wire import headers as names
from binder.wire.envelope import Delivery, Publication
from binder.wire.failure import Failure
from binder.wire.properties import TRANSIENT, Properties

REPLY_SUFFIX = ".binder.reply"
_MARK = REPLY_SUFFIX.encode()


def failure_reply(request: Delivery, failure: Failure) -> Publication | None:
    """None unless binder made the request: any other caller would take this for an answer."""
    if _MARK not in request.properties:
        return None
    asked = Properties.decode(request.properties)
    if not asked.reply_to or not asked.reply_to.endswith(REPLY_SUFFIX):
        return None
    headers = {names.REASON: failure.reason.value, names.EXCEPTION_MESSAGE: failure.message}
    properties = Properties(headers=headers, delivery_mode=TRANSIENT, correlation_id=asked.correlation_id)
    return Publication("", asked.reply_to, properties.encode(), b"", mandatory=False)


def failure_in(reply: Properties) -> RequestFailedError | None:
    if names.REASON not in reply.headers:
        return None
    return RequestFailedError(names.text_in(reply.headers, names.EXCEPTION_MESSAGE))
