"""Declares a topology, and explains what the broker refuses."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from logging import WARNING
from typing import Protocol

from binder.broker import Channel, Connection, Refusal
from binder.broker.interface import ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED
from binder.errors import BinderError, BrokerUnavailableError, TopologyConflictError
from binder.runtime.log import log
from binder.topology.model import Bind, Declaration, Exchange, Queue, Topology

_MISMATCH = re.compile(r"inequivalent arg '(.+?)' for .*: received (.*) but current is (.*)", re.DOTALL)
_QUOTED = re.compile(r"'(.*?)'(?: of type '\w+')?\Z", re.DOTALL)
_HINTS = {
    "transient_nonexcl_queues": ("durable", "this RabbitMQ no longer allows a shared queue that is not durable"),
    "x-delayed-message": ("type", "a delayed exchange needs the rabbitmq_delayed_message_exchange plugin"),
}


class Rules(Protocol):
    @property
    def declare(self) -> bool: ...
    @property
    def on_mismatch(self) -> str: ...


@asynccontextmanager
async def borrowed_channel(connection: Connection) -> AsyncIterator[Channel]:
    """A refusal closes its channel, so whatever may be refused gets one of its own."""
    channel = await connection.channel()
    try:
        yield channel
    finally:
        await channel.close()


async def declare(connection: Connection, topology: Topology, rules: Rules, *, shared: bool = False) -> None:
    """`shared` marks the error and audit queues, which serve however another service has declared them.

    Raises `TopologyConflictError`, or `BrokerUnavailableError` where trying again may help.
    """
    todo = [(declaration, rules.declare) for declaration in topology][::-1]
    while todo:
        async with borrowed_channel(connection) as channel:
            try:
                while todo:
                    await _apply(channel, *todo[-1])
                    todo.pop()
            except Refusal as refusal:
                declaration, creating = todo.pop()
                error = explain(refusal, declaration)
                denied = refusal.code == ACCESS_REFUSED and not isinstance(declaration, Bind)
                differs = "inequivalent arg" in str(refusal)
                if not creating or not (denied or (differs and (shared or rules.on_mismatch == "warn"))):
                    raise error from None
                if not shared:
                    log(WARNING, "using_existing", f"Using what exists on the broker: {error}")
                if denied and not await exists(connection, declaration):
                    raise error from None


async def exists(connection: Connection, declaration: Declaration) -> bool:
    async with borrowed_channel(connection) as channel:
        try:
            await _apply(channel, declaration, create=False)
        except Refusal as refusal:
            return refusal.code != NOT_FOUND
    return True


async def depths_of(connection: Connection, queues: Iterable[str]) -> dict[str, int]:
    """Ready messages, for those of the queues that exist."""
    todo, depths = list(queues), {}
    while todo:
        async with borrowed_channel(connection) as channel:
            with suppress(Refusal):
                while todo:
                    queue = todo.pop()
                    depths[queue] = (await channel.depth(queue)).messages
    return depths


async def _apply(channel: Channel, declaration: Declaration, create: bool) -> None:
    match declaration:
        case Queue(exclusive=True):  # Nobody else can have declared it.
            await channel.declare(declaration)
        case _ if create:
            await channel.declare(declaration)
        case Queue(name):
            await channel.depth(name)
        case Exchange(name):
            await channel.require_exchange(name)


def explain(refusal: Refusal, declaration: Declaration) -> BinderError:
    text = str(refusal).partition(" - ")[2] or str(refusal)
    subject = _subject(declaration)
    if mismatch := _MISMATCH.search(text):
        name, ours, theirs = mismatch[1], _value(mismatch[2]), _value(mismatch[3])
        advice = f" To change the queue and keep its messages, run `binder migrate {subject.partition(' ')[2]}`."
        return TopologyConflictError(
            f"{subject} exists on the broker with {name} {theirs}, but {_where(declaration, name)} makes it {ours}. "
            f"Services that share it must agree.{advice if isinstance(declaration, Queue) else ''}"
        )
    for mark, (name, hint) in _HINTS.items():
        if mark in text:
            return TopologyConflictError(f"the broker refuses {subject}, from {_where(declaration, name)}: {hint}")
    is_absent = text.startswith(("no queue", "no exchange"))
    if refusal.code in (RESOURCE_LOCKED, 541) or (refusal.code == NOT_FOUND and not is_absent):
        return BrokerUnavailableError(f"the broker cannot declare {subject} now: {text}")
    named = [name for name in declaration.causes if name and re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)]
    culprit = max(named, key=lambda name: (name.startswith("x-"), name != "x-queue-type"), default="")
    return TopologyConflictError(f"the broker refuses {subject}, from {_where(declaration, culprit)}: {text}")


def _subject(declaration: Declaration) -> str:
    if isinstance(declaration, Bind):
        return f"the binding of {declaration.queue!r} to {declaration.exchange!r}"
    return f"{type(declaration).__name__.lower()} {declaration.name!r}"


def _value(described: str) -> str:
    quoted = _QUOTED.search(described)
    return (quoted[1] or '""') if quoted else "unset" if described == "none" else described


def _where(declaration: Declaration, name: str) -> str:
    cause = declaration.causes.get(name) or declaration.causes.get("")
    if not cause:
        return "this service"
    if not cause.key:
        return str(cause.origin)
    return f"{cause.origin} ({cause.key}{', left at its default' if cause.is_default else ''})"
