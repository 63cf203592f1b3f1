"""A test's own view of a virtual host. On RabbitMQ it goes through pika, a client that shares no code with binder."""

import base64
import json
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPSConnection
from itertools import islice
from urllib.parse import quote, unquote, urlsplit

import pika
from pika.exceptions import AMQPError, ChannelClosedByBroker

from tests.support.waiting import until


@dataclass
class Received:
    exchange: str
    routing_key: str
    properties: pika.BasicProperties
    body: bytes

    @property
    def headers(self):
        return self.properties.headers or {}


class Host:
    """What RabbitMQ and the embedded broker both offer: these, and `url`, `version`, `publish` and `depth`."""

    def drain(self, queue):
        """Remove and return all that is ready."""
        return self._fetch(queue, limit=None)

    def take(self, queue, count, timeout=10):
        """Remove and return `count` messages, waiting for them and, if need be, for the queue."""
        taken = []

        def enough_messages():
            if self.exists(queue):
                taken.extend(self._fetch(queue, limit=count - len(taken)))
            return len(taken) == count

        try:
            until(enough_messages, timeout)
        except AssertionError:
            raise AssertionError(f"{queue} gave {len(taken)} of {count} messages in {timeout} s") from None
        return taken


@dataclass(frozen=True)
class Server:
    """A RabbitMQ node, with an administrator's credentials in `url`."""

    url: str
    management: str

    @classmethod
    def at(cls, url, management=None):
        address = urlsplit(url)
        return cls(url, management or f"http://{address.hostname}:{(address.port or 5672) + 10000}")

    @property
    def credentials(self):
        address = urlsplit(self.url)
        return unquote(address.username or "guest"), unquote(address.password or "guest")

    @cached_property
    def version(self):
        major, minor, *_ = self.api("GET", "overview")["rabbitmq_version"].split(".")
        return int(major), int(minor)

    def api(self, method, path, body=None):
        """Call the management API. `path` may start with `/api/`."""
        address = urlsplit(self.management)
        link = (HTTPSConnection if address.scheme == "https" else HTTPConnection)(address.netloc, timeout=60)
        login = base64.b64encode(":".join(self.credentials).encode()).decode()
        try:
            link.request(
                method,
                "/api/" + path.lstrip("/").removeprefix("api/"),
                None if body is None else json.dumps(body),
                {"Authorization": f"Basic {login}", "Content-Type": "application/json"},
            )
            response = link.getresponse()
            answer = response.read()
        finally:
            link.close()
        assert response.status < 300, f"{method} {path}: {response.status} {answer.decode()}"
        return json.loads(answer) if answer else None


class RabbitHost(Host):
    def __init__(self, server, vhost):
        self.server = server
        self.vhost = vhost
        self.management = server.management
        self.url = self._url_for(*server.credentials)
        self._connections = []
        self._channels = {}
        self._users = []
        self._lock = threading.RLock()

    @classmethod
    @contextmanager
    def fresh(cls, server):
        host = cls(server, f"test-{uuid.uuid4().hex[:12]}")
        host.create()
        try:
            yield host
        finally:
            host.disconnect()
            for name in host._users:
                host.api("DELETE", f"users/{name}")
            host.api("DELETE", "vhosts/{vhost}")

    def create(self):
        self.api("PUT", "vhosts/{vhost}", {})
        self._permit(self.server.credentials[0], ".*", ".*", ".*")

    @property
    def version(self):
        return self.server.version

    def api(self, method, path, body=None):
        return self.server.api(method, path.replace("{vhost}", quote(self.vhost, safe="")), body)

    def user(self, configure=".*", write=".*", read=".*", *, password="s3cret-word", tags=""):
        """The URL of a new account with these permissions."""
        name = f"user-{uuid.uuid4().hex[:12]}"
        self.api("PUT", f"users/{name}", {"password": password, "tags": tags})
        self._users.append(name)
        self._permit(name, configure, write, read)
        return self._url_for(name, password)

    def channel(self):
        """A pika channel on a connection of its own, which is closed when the test ends."""
        parameters = pika.URLParameters(self.url)
        parameters.virtual_host = self.vhost
        parameters.heartbeat = 0  # Nothing services these connections between calls.
        parameters.blocked_connection_timeout = 10
        self._connections.append(connection := pika.BlockingConnection(parameters))
        return connection.channel()

    def publish(self, exchange, key, body, **properties):
        with self._lock:
            self._channel_for("publishing").basic_publish(exchange, key, body, pika.BasicProperties(**properties))

    def depth(self, queue):
        with self._lock:
            return self._channel_for("reading").queue_declare(queue, passive=True).method.message_count

    def exists(self, queue):
        try:
            self.depth(queue)
        except ChannelClosedByBroker as refusal:
            return refusal.reply_code != 404
        return True

    def disconnect(self):
        for connection in self._connections:
            with suppress(AMQPError, OSError):
                connection.close()
        self._connections.clear()
        self._channels.clear()

    def _fetch(self, queue, limit):
        with self._lock:
            channel = self._channel_for("reading")
            found = []
            # A consumer is much faster than `basic.get`, but would take more than a limit allows.
            if limit is None and (depth := self.depth(queue)) > 100:
                for delivery in channel.consume(queue, inactivity_timeout=1):
                    if delivery[0]:
                        found.append(delivery)
                        channel.basic_ack(delivery[0].delivery_tag)
                    if not delivery[0] or len(found) == depth:
                        break
                channel.cancel()
            found += islice(
                iter(lambda: channel.basic_get(queue, auto_ack=True), (None, None, None)),
                limit,
            )
        return [Received(method.exchange, method.routing_key, properties, body) for method, properties, body in found]

    def _channel_for(self, purpose):
        """Publishing has a connection to itself, as an alarm blocks the whole of one that publishes."""
        channel = self._channels.get(purpose)
        if channel:
            with suppress(AMQPError):  # Notices that the broker has closed it.
                channel.connection.process_data_events()
            if channel.is_open:
                return channel
        channel = channel.connection.channel() if channel and channel.connection.is_open else self.channel()
        channel.confirm_delivery()
        self._channels[purpose] = channel
        return channel

    def _permit(self, user, configure, write, read):
        rights = {"configure": configure, "write": write, "read": read}
        self.api("PUT", "permissions/{vhost}/" + quote(user, safe=""), rights)

    def _url_for(self, user, password):
        address = urlsplit(self.server.url)
        login = f"{quote(user, safe='')}:{quote(password, safe='')}"
        vhost = "" if self.vhost == "/" else self.vhost
        return f"{address.scheme}://{login}@{address.netloc.rpartition('@')[2]}/{vhost}"
