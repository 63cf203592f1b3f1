"""Opens a connection with kombu, and says in plain words why it could not."""

import asyncio
import random
import socket
import ssl
import struct
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import amqp
import kombu
from amqp.transport import SSLTransport
from kombu.transport import pyamqp

from binder.broker.rabbit.connection import RabbitConnection
from binder.config import Address, ConnectionSettings, TlsSettings
from binder.errors import BrokerUnavailableError, ConfigurationError, LoginRefusedError

# py-amqp's default aborts a link after one second of stalled sending. Heartbeats decide that here.
_SOCKET_SETTINGS = {socket.TCP_USER_TIMEOUT: 0} if hasattr(socket, "TCP_USER_TIMEOUT") else {}


class _TlsStream(SSLTransport):  # type: ignore[misc]
    """Takes a ready `SSLContext`, which py-amqp's options cannot."""

    def _wrap_socket(self, sock: socket.socket, context: ssl.SSLContext, host: str) -> ssl.SSLSocket:
        self.sock.settimeout(self.connect_timeout)
        return context.wrap_socket(sock, server_hostname=host)

    def _shutdown_transport(self) -> None:
        """Skip the TLS goodbye, which can block."""


class _Handshake(pyamqp.Connection):  # type: ignore[misc]
    def Transport(self, host: str, timeout: float, tls: Any, *timeouts: None, **options: Any) -> Any:
        if tls:
            return _TlsStream(host, connect_timeout=timeout, ssl=tls, **options)
        return super().Transport(host, timeout, False, *timeouts, **options)

    def connect(self) -> None:
        try:
            super().connect()
        except BaseException:
            self.collect()  # py-amqp leaves the socket open after a protocol error.
            raise


class _Transport(pyamqp.Transport):  # type: ignore[misc]
    Connection = _Handshake


async def connect_to_rabbit(settings: ConnectionSettings, name: str) -> RabbitConnection:
    dialed: Future[Any] = Future()

    def dial() -> None:
        try:
            dialed.set_result(_dial_any(settings, name))
        except Exception as error:
            dialed.set_exception(error)

    dialed.set_running_or_notify_cancel()
    threading.Thread(target=dial, name="binder-dial", daemon=True).start()
    try:
        return RabbitConnection(await asyncio.wrap_future(dialed))
    except asyncio.CancelledError:
        dialed.add_done_callback(lambda late: late.exception() or late.result().collect())
        raise


def _dial_any(settings: ConnectionSettings, name: str) -> Any:
    addresses = list(settings.addresses)
    if settings.address_shuffle_mode == "random":
        random.shuffle(addresses)
    context = _tls_context(settings.ssl) if settings.ssl.enabled else None
    failures = []
    for address in addresses:
        try:
            return _dial(settings, address, context, name)
        except (OSError, ValueError, struct.error, amqp.AMQPError) as error:
            failures.append(_explain(error, settings, address))
    hopeless = all(isinstance(failure, LoginRefusedError) for failure in failures)
    raise (LoginRefusedError if hopeless else BrokerUnavailableError)("; ".join(map(str, failures)))


def _dial(settings: ConnectionSettings, address: Address, context: ssl.SSLContext | None, name: str) -> Any:
    prefix = settings.connection_name_prefix
    client = kombu.Connection(
        hostname=address.host,
        port=address.port,
        userid=settings.username,
        password=settings.password.get_secret_value,  # As a callable, an empty one is not replaced by "guest".
        virtual_host=settings.virtual_host,
        ssl={"context": context, "host": address.host} if context else False,
        heartbeat=settings.heartbeat,
        connect_timeout=settings.connection_timeout / 1000 or None,
        transport=_Transport,
        transport_options={
            "socket_settings": _SOCKET_SETTINGS,
            "client_properties": {"product": "binder", "connection_name": f"{prefix}#{name}" if prefix else name},
        },
    )
    handshake = client.transport.establish_connection()
    handshake.frame_writer = None  # Its buffer is a whole frame, and would wait long for the cycle collector.
    return handshake


def _tls_context(tls: TlsSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError as error:
        raise ConfigurationError(f"cannot load the CA file {tls.ca_file}: {error.strerror}") from None
    context.check_hostname = tls.verify_hostname and tls.validate_server_certificate
    if not tls.validate_server_certificate:
        context.verify_mode = ssl.CERT_NONE
    if tls.certificate_file:
        password = tls.key_password.get_secret_value() if tls.key_password else ""
        try:
            context.load_cert_chain(tls.certificate_file, tls.key_file, password)
        except OSError as error:
            raise ConfigurationError(
                f"cannot load the client certificate {tls.certificate_file} and its key: {error.strerror}"
            ) from None
    return context


def _explain(error: Exception, settings: ConnectionSettings, address: Address) -> BrokerUnavailableError:
    broker = f"the broker at {address.host}:{address.port}"
    match error:
        case amqp.AccessRefused():
            return LoginRefusedError(f"{broker} refused the login: check the password of user {settings.username!r}")
        case amqp.NotAllowed():
            return LoginRefusedError(f"{broker} refused virtual host {settings.virtual_host!r}: {error.reply_text}")
        case ssl.SSLCertVerificationError():
            return LoginRefusedError(f"the certificate of {broker} is not trusted: {error.verify_message}")
        case amqp.UnexpectedFrame() | struct.error():
            return BrokerUnavailableError(f"{broker} does not speak AMQP: check the port, and whether it needs TLS")
    cause = str(error)
    with suppress(AttributeError):
        cause = error.strerror or cause  # type: ignore[attr-defined]
    return BrokerUnavailableError(f"cannot reach {broker}: {cause}")
