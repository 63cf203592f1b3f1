"""An event loop on a thread of its own, for helpers that both plain and async tests call."""

import asyncio
import threading
from concurrent.futures import Future


class BackgroundLoop:
    def __init__(self):
        started = Future()

        async def idle():
            stopping = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), stopping))
            await stopping.wait()

        self._thread = threading.Thread(target=asyncio.run, args=[idle()], name="test-support", daemon=True)
        self._thread.start()
        self._loop, self._stopping = started.result()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def call(self, function):
        async def called():
            return function()

        return self.run(called())

    def stop(self):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
