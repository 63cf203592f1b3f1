"""Other tests trust these helpers to really break a link and really kill a node."""

import socket

import pika
import pytest
from pika.exceptions import AMQPConnectionError


def test_the_relay_cuts_refuses_and_stalls(relay):
    connection = pika.BlockingConnection(pika.URLParameters(relay.url))
    relay.cut()
    with pytest.raises(AMQPConnectionError):
        connection.channel()

    relay.refuse()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", relay.port))

    relay.accept()
    relay.stall()
    with socket.create_connection(("127.0.0.1", relay.port), timeout=0.2) as link:
        link.sendall(b"AMQP\0\0\x09\x01")
        with pytest.raises(TimeoutError):
            link.recv(1)
        relay.release()
        link.settimeout(10)
        assert link.recv(1) == b"\x01"
    assert relay.connections == 2


def test_drain_and_take_remove_what_they_return(rabbit):
    rabbit.channel().queue_declare("jobs", durable=True)
    for number in range(150):
        rabbit.publish("", "jobs", str(number), headers={"number": number})
    assert [job.body for job in rabbit.take("jobs", 2)] == [b"0", b"1"]
    assert [job.headers["number"] for job in rabbit.drain("jobs")] == list(range(2, 150))
    assert rabbit.depth("jobs") == 0
    with pytest.raises(AssertionError, match="0 of 1"):
        rabbit.take("missing", 1, timeout=0.05)
