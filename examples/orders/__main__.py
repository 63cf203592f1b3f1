"""Places three orders and asks what became of them."""

import logging
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from binder import Binder, BinderError
from examples.orders import billing
from examples.orders.billing import OrderCancelled, OrderPlaced
from examples.orders.database import Database


def main(broker: str, folder: Path) -> None:
    billing.container.database.override(Database(str(folder / "orders.sqlite")))
    with Binder.from_file(
        Path(__file__).with_name("bindings.yaml"),
        handlers=[billing],
        container=billing.container,
        middleware=billing.middleware,
        broker=broker,
    ) as app:
        app.send("orders", OrderPlaced(order_id="flaky", cents=2500))
        app.send("orders", OrderPlaced(order_id="declined", cents=999_999))
        app.send("orders", OrderCancelled(order_id="unwanted"))
        deadline = time.monotonic() + 30
        while app.request("orders.status", "flaky", reply=str) != "paid" and time.monotonic() < deadline:
            time.sleep(0.2)
        for order_id in ("flaky", "declined", "unwanted"):
            print(f"order {order_id!r} is {app.request('orders.status', order_id, reply=str)}")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--broker", metavar="URL", default="memory://", help="default: the embedded broker")
    logging.basicConfig(level=logging.INFO, format="%(levelname)-7s %(message)s")
    try:
        with TemporaryDirectory() as folder:
            main(parser.parse_args().broker, Path(folder))
    except BinderError as error:
        sys.exit(str(error))
