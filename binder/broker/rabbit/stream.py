"""A connected socket on the event loop: large reads, and writes that never block."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable

_READ_SIZE = 256 * 1024
_TLS_RECORD = 16 * 1024
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Stream:
    """asyncio's own transports cannot adopt a socket whose TLS session has already begun."""

    def __init__(self, sock: socket.socket, on_data: Callable[[bytes], None], on_lost: Callable[[str], None]) -> None:
        self._sock = sock
        self._on_data = on_data
        self._on_lost = on_lost
        self._is_tls = isinstance(sock, ssl.SSLSocket)
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._backlog: deque[memoryview] = deque()
        self._open = True
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def _read(self) -> None:
        size = 0
        trouble = None
        try:
            # TLS yields one record a call. Leaving room for a whole one keeps decrypted bytes from hiding from poll.
            while count := self._sock.recv_into(self._buffer[size:]):
                size += count
                if not self._is_tls or size > _READ_SIZE - _TLS_RECORD:
                    break
            else:
                trouble = "the broker closed the socket"
        except _NOT_NOW:
            pass
        except OSError as error:
            trouble = error.strerror or str(error)
        if size:
            self._on_data(bytes(self._buffer[:size]))
        if trouble:
            self._on_lost(trouble)

    def write(self, data: bytes) -> None:
        if self._open:
            self._backlog.append(memoryview(data))
            if len(self._backlog) == 1 and not self._flush():
                self._loop.add_writer(self._sock.fileno(), self._on_writable)

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._sock.fileno())

    def _flush(self) -> bool:
        """Whether the backlog is now empty."""
        backlog = self._backlog
        try:
            while backlog:
                sent = self._sock.send(backlog[0])
                if sent == len(backlog[0]):
                    backlog.popleft()
                else:
                    backlog[0] = backlog[0][sent:]
        except _NOT_NOW:
            return False
        except OSError:
            backlog.clear()  # The reader reports the loss, after the broker's last words.
        return True

    def close(self) -> None:
        if self._open:
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self.disown()

    def disown(self) -> None:
        """Close our descriptor without touching the poller, which a forked child shares with its parent."""
        self._open = False
        self._backlog.clear()
        self._buffer = memoryview(b"")  # A dead connection may wait long for the cycle collector.
        self._sock.close()
