"""A TCP forwarder on loopback, so that a test can cut or stall the link to a broker."""

import asyncio
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.background import BackgroundLoop


class Relay:
    def __init__(self, url):
        self._target = urlsplit(url)
        self.connections = 0
        """How many have been accepted."""
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._links = set()
        self._server = None
        self.port = 0
        self._reserve_port()
        login = self._target.netloc.rpartition("@")[0]
        self.url = self._target._replace(netloc=f"{login}@127.0.0.1:{self.port}").geturl()
        self._background = BackgroundLoop()
        self.accept()

    def cut(self):
        """Drop the current links, with whatever a stall has held back. New ones are still accepted."""
        self._background.run(self._cut())

    def stall(self):
        """Forward nothing, in either direction, until `release`."""
        self._background.call(self._flowing.clear)

    def release(self):
        self._background.call(self._flowing.set)

    def refuse(self):
        """Refuse new connections until `accept`. Current links are left alone."""
        self._background.call(self._stop_listening)

    def accept(self):
        if not self._server:
            self._server = self._background.run(asyncio.start_server(self._link, sock=self._socket))

    def close(self):
        self.refuse()
        self.cut()
        self._background.stop()
        self._socket.close()

    def _reserve_port(self):
        """A bound socket that does not listen refuses connections, and keeps the port from other tests."""
        self._socket = socket.socket(proto=socket.IPPROTO_TCP)  # Only then does asyncio turn Nagle's delay off.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", self.port))
        self.port = self._socket.getsockname()[1]

    def _stop_listening(self):
        if self._server:
            self._server.close()
            self._server = None
            self._reserve_port()

    async def _cut(self):
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links)

    async def _link(self, from_client, to_client):
        self.connections += 1
        self._links.add(link := asyncio.current_task())
        writers = [to_client]
        try:
            with suppress(OSError, asyncio.CancelledError):
                from_broker, to_broker = await asyncio.open_connection(self._target.hostname, self._target.port or 5672)
                writers.append(to_broker)
                await asyncio.gather(self._forward(from_client, to_broker), self._forward(from_broker, to_client))
        finally:
            self._links.discard(link)
            for writer in writers:
                writer.transport.abort()

    async def _forward(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        writer.close()
