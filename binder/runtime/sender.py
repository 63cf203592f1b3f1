"""What an application's own code does on one producer binding: sends, and requests."""

import asyncio
import builtins
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache
from threading import TIMEOUT_MAX
from typing import Any

from binder.errors import RequestTimeoutError, SendTimeoutError, UndecodableBodyError
from binder.runtime import tracing
from binder.runtime.lane import current_slot
from binder.runtime.loops import Io, call_on
from binder.runtime.outlet import Outlet, new_id
from binder.runtime.publisher import Target
from binder.runtime.requests import Replies
from binder.runtime.sending import asend, send
from binder.runtime.suspects import Suspects
from binder.wire.envelope import Delivery, Publication
from binder.wire.message import type_name_of
from binder.wire.payloads import Decoder, decoder_for
from binder.wire.properties import Properties

type Headers = Mapping[str, Any] | None
type TypeName = str | builtins.type | None


@lru_cache(maxsize=256)
def _decoder_for(shape: Any) -> Decoder:
    if shape is not None:
        return decoder_for(shape)
    as_json, as_text = decoder_for(Any), decoder_for(str)

    def decode(reply: Delivery) -> Any:
        try:
            return as_json(reply)
        except UndecodableBodyError:  # A handler's text is sent unquoted.
            return as_text(reply)

    return decode


class Sender:
    def __init__(self, io: Io, outlet: Outlet, target: Target, suspects: Suspects) -> None:
        self.outlet = outlet
        self.replies: Replies | None = None
        self._io = io
        self._target = target
        self._suspects = suspects
        self._timeout = outlet.binding.producer.send_timeout / 1000
        self._traced = tracing.sending(outlet.exchange)

    def encode(
        self,
        payloads: Iterable[Any],
        headers: Headers,
        kind: TypeName,
        key: str | None,
        given: Properties | None = None,
    ) -> Iterable[Publication]:
        name = type_name_of(kind)
        return self.outlet.packed(self.outlet.encode(payload, headers, name, key, given) for payload in payloads)

    def send(self, publications: Iterable[Publication], timeout: float | None) -> None:
        with self._traced(publications) as stamped:
            send(self._io, self._target, stamped, self._timeout if timeout is None else timeout)

    async def asend(self, publications: Iterable[Publication], timeout: float | None) -> None:
        with self._traced(publications) as stamped:
            await asend(self._io, self._target, stamped, self._timeout if timeout is None else timeout)

    def request(
        self, payload: Any, headers: Headers, kind: TypeName, key: str | None, shape: Any, timeout: float
    ) -> Any:
        decode, deadline = _decoder_for(shape), time.monotonic() + timeout
        with self._awaiting_reply(timeout) as (given, reply):
            self.send(self.encode([payload], headers, kind, key, given), timeout)
            return decode(reply.result(min(deadline - time.monotonic(), TIMEOUT_MAX)))

    async def arequest(
        self, payload: Any, headers: Headers, kind: TypeName, key: str | None, shape: Any, timeout: float
    ) -> Any:
        decode, deadline = _decoder_for(shape), time.monotonic() + timeout
        with self._awaiting_reply(timeout) as (given, reply):
            await self.asend(self.encode([payload], headers, kind, key, given), timeout)
            async with asyncio.timeout(deadline - time.monotonic()):
                return decode(await asyncio.wrap_future(reply))

    @contextmanager
    def _awaiting_reply(self, timeout: float) -> Iterator[tuple[Properties, Future[Delivery]]]:
        assert self.replies
        binding, exchange = self.outlet.binding.name, self.outlet.exchange
        if exchange not in self._suspects.spared and current_slot.get():
            call_on(self._io.loop, self._suspects.spare, exchange)
        correlation_id = self.replies.prefix_for(binding) + new_id()
        reply = self.replies.waiting[correlation_id] = Future()
        try:
            yield Properties(correlation_id=correlation_id, reply_to=self.replies.queue.name), reply
        except SendTimeoutError as error:
            raise RequestTimeoutError(f"no reply to {binding!r}: {error}") from None
        except TimeoutError:
            raise RequestTimeoutError(f"no reply to {binding!r} within {timeout:g} s") from None
        finally:
            self.replies.waiting.pop(correlation_id, None)
