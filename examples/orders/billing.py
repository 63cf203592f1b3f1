"""The billing service: `binder run examples.orders.billing --config examples/orders/bindings.yaml`."""

import os
from contextlib import AbstractContextManager

from dependency_injector import containers, providers
from dependency_injector.wiring import Provide
from pydantic import BaseModel

from binder import Message, binding
from examples.orders.database import Database
from examples.orders.payments import FlakyGateway


class OrderPlaced(BaseModel):
    order_id: str
    cents: int


class OrderCancelled(BaseModel):
    order_id: str


class OrderPaid(BaseModel):
    order_id: str
    receipt: str


class Services(containers.DeclarativeContainer):
    database = providers.ThreadSafeSingleton(Database, os.environ.get("ORDERS_DB", "orders.sqlite"))
    gateway = providers.ThreadSafeSingleton(FlakyGateway, outages=2)


def transaction(message: Message) -> AbstractContextManager[None]:
    return container.database().transaction()


# `binder run` looks for these two names beside the handlers.
container = Services()
middleware = [transaction]


@binding("orders", type=OrderPlaced, output="orders.paid")
def placed(
    order: OrderPlaced,
    database: Database = Provide[Services.database],
    gateway: FlakyGateway = Provide[Services.gateway],
) -> OrderPaid:
    # A message can come twice. The row keeps the second from undoing a cancellation, and the order's id is the
    # gateway's idempotency key.
    database.execute("INSERT OR IGNORE INTO orders VALUES (?, 'paid')", order.order_id)
    return OrderPaid(order_id=order.order_id, receipt=gateway.charge(order.order_id, order.cents))


@binding("orders", type=OrderCancelled)
def cancelled(order: OrderCancelled, database: Database = Provide[Services.database]) -> None:
    database.execute("INSERT OR REPLACE INTO orders VALUES (?, 'cancelled')", order.order_id)


@binding("orders.status")
def status(order_id: str, database: Database = Provide[Services.database]) -> str:
    """Answers `app.request("orders.status", order_id, reply=str)`."""
    row = database.execute("SELECT status FROM orders WHERE id = ?", order_id).fetchone()
    return str(row[0]) if row else "unknown"
