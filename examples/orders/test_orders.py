from pathlib import Path

import pytest

from examples.orders import billing
from examples.orders.billing import OrderCancelled, OrderPaid, OrderPlaced
from examples.orders.database import Database
from examples.orders.payments import FlakyGateway


@pytest.fixture
def start(binder_kit, tmp_path):
    return lambda outages: binder_kit(
        Path(__file__).with_name("bindings.yaml"),
        handlers=[billing],
        container=billing.container,
        overrides={"database": Database(tmp_path / "orders.sqlite"), "gateway": FlakyGateway(outages)},
        middleware=billing.middleware,
    )


def status(kit):
    return kit.app.request("orders.status", "1", reply=str)


def test_a_failed_payment_is_rolled_back_and_tried_again(start):
    kit = start(outages=2)
    kit.send("orders", OrderPlaced(order_id="1", cents=100))
    kit.advance(2.4)
    assert status(kit) == "unknown"
    kit.advance(0.1)
    assert status(kit) == "paid"
    assert [paid.payload.receipt for paid in kit.sent("orders.paid", OrderPaid)] == ["receipt-1"]
    assert [type(error) for error in kit.errors] == [ConnectionError] * 2


def test_a_long_outage_ends_in_the_error_queue(start):
    kit = start(outages=3)
    kit.send("orders", OrderPlaced(order_id="1", cents=100))
    kit.advance(60)
    [letter] = kit.dead_letters("orders")
    assert (letter.payload.order_id, letter.headers["RetryCount"]) == ("1", 3)


def test_a_declined_card_is_not_tried_again(start):
    kit = start(outages=0)
    kit.send("orders", OrderPlaced(order_id="1", cents=999_999))
    kit.settle()
    assert [letter.error for letter in kit.dead_letters("orders")] == ["the card for order 1 was declined"]


def test_each_type_finds_its_handler(start):
    kit = start(outages=0)
    kit.send("orders", OrderCancelled(order_id="1"))
    kit.send("orders", {"order_id": "1"}, type="OrderShipped")
    kit.settle()
    assert status(kit) == "cancelled"
    assert [letter.reason for letter in kit.dead_letters("orders")] == ["unhandled"]
