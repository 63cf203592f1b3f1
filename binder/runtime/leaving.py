"""How a consumer leaves its queue without costing a healthy message a delivery, or an ordered one its place."""

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from binder.runtime.session import Session

_LOOKS, _LOOK_SECONDS = 100, 0.01
# A channel passes a quorum queue 32 uncommitted answers at most. It keeps the rest, forgets them if it closes first,
# and offers no way to wait for them.
_SAFE_BURST, _COMMIT_SECONDS = 24, 0.5


async def leave(session: Session) -> None:
    """Returns once the channel may close. Closing requeues, in order and as after a crash, whatever is left."""
    inbox, channel, changed = session.inbox, session.channel, session.lane.changed
    if inbox.is_ordered and not session.was_cancelled:
        await changed.until(lambda: session.has_only_unstarted or channel.closed.done())
        # A cancel lets a waiting consumer overtake what we hold.
        if session.lane.consumer.single_active_consumer or not (inbox.is_quorum and session.returns_are_free):
            return
    session.holds_acks = True
    try:
        if inbox.is_quorum and not session.was_cancelled and (inbox.is_ordered or not session.returns_are_free):
            await _until_nothing_is_on_its_way(session)
        await channel.cancel(session.tag)
        await channel.sync()
    finally:
        session.holds_acks = False
    answered_before = session.answered
    session.flush()
    session.on_silent()
    await changed.until(lambda: not session.unsettled or channel.closed.done())
    is_remote = session.subscription.link.settings.memory is None
    if inbox.is_quorum and is_remote and session.answered - answered_before > _SAFE_BURST:
        await asyncio.sleep(_COMMIT_SECONDS)


async def _until_nothing_is_on_its_way(session: Session) -> None:
    """The broker itself returns a delivery that crosses a cancel: out of order and, before 4.3, at a cost."""
    for _ in range(_LOOKS):
        ready = (await session.channel.depth(session.queue)).messages
        if not ready or session.delivered - session.answered >= session.prefetch:
            return
        await asyncio.sleep(_LOOK_SECONDS)
