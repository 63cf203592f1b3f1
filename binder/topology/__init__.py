"""Settings to exchanges, queues and bindings. Nothing here does any I/O."""

from binder.config import Cause
from binder.topology.model import Arguments, Bind, Declaration, Exchange, Inbox, Queue, Route, Topology
from binder.topology.own_queues import error_queue
from binder.topology.planning import binding_topology, plan, shares
from binder.topology.receiving import inboxes, is_crowded
from binder.topology.sending import exchange_name, sender_topology

__all__ = [
    "Arguments",
    "Bind",
    "Cause",
    "Declaration",
    "Exchange",
    "Inbox",
    "Queue",
    "Route",
    "Topology",
    "binding_topology",
    "error_queue",
    "exchange_name",
    "inboxes",
    "is_crowded",
    "plan",
    "sender_topology",
    "shares",
]
