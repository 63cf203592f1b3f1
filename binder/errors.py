"""Every error that binder raises. Each message names the cause and holds no secret."""


class BinderError(Exception):
    """The base of the family."""


class ConfigurationError(BinderError):
    """A setting, a configuration file or a handler's signature is wrong."""


class UnknownBindingError(ConfigurationError):
    """A name matches no binding, or several."""


class StateError(BinderError):
    """A call came at the wrong time, such as a send before the application has started."""


class TopologyConflictError(BinderError):
    """The broker refuses a declaration, or lacks something that must already exist."""


class BrokerUnavailableError(BinderError):
    """The broker cannot be reached, or the connection to it was lost."""


class LoginRefusedError(BrokerUnavailableError):
    """The broker answers but refuses the credentials or the virtual host, or its certificate is not trusted."""


class UndecodableBodyError(BinderError):
    """A body is not the text, JSON, batch or compressed data that it should be."""


class InvalidPayloadError(BinderError):
    """A payload or a header fails validation, or cannot be encoded."""


class SendError(BinderError):
    """A message was not sent, or may not have been."""


class UnroutableError(SendError):
    """No queue receives the message."""


class SendRefusedError(SendError):
    """The broker refuses the message: a full queue, a missing permission, or a message that is too large."""


class SendTimeoutError(SendError):
    """No confirm came in time. The message may or may not have arrived."""


class SendBlockedError(SendError):
    """An outgoing filter blocked the message."""


class RequestTimeoutError(BinderError):
    """No reply came in time."""


class RequestFailedError(BinderError):
    """The handler of a request failed for good. The message is that handler's own error text."""


class HandlerTimeoutError(BinderError):
    """A handler ran past its `handler-timeout`."""
