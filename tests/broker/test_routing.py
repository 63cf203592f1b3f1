"""The contract: where a publication goes, and what its publisher hears."""

import pytest

from binder.broker import Confirm, Refusal
from binder.topology.model import Bind, Exchange, Queue
from binder.wire.envelope import Publication
from binder.wire.fields import Byte, Long, RawString, Timestamp
from binder.wire.properties import Properties
from tests.support.client import CLASSIC, QUORUM, Client, bodies, headers_of


async def test_topic_patterns(broker):
    keys = ["", "a", "b", "a.b", "a.b.c", "a..c", "x.b"]
    expected = {
        "#": keys,
        "*": ["a", "b"],
        "": [""],
        "a.#": ["a", "a.b", "a.b.c", "a..c"],
        "#.b": ["b", "a.b", "x.b"],
        "a.*.c": ["a.b.c", "a..c"],
        "#.b.#": ["b", "a.b", "a.b.c", "x.b"],
        "a*": [],
    }
    async with Client.open(broker) as client:
        await client.declare(Exchange("events"))
        for pattern in expected:
            await client.declare(Queue(f"q{pattern}"), Bind("events", f"q{pattern}", pattern))
        for key in keys:
            await client.publish("events", key, key)
        assert {pattern: bodies(await client.drain(f"q{pattern}")) for pattern in expected} == expected


async def test_direct_fanout_and_default_exchanges_give_one_copy_a_queue(broker):
    async with Client.open(broker) as client:
        await client.declare(Queue("a"), Queue("b"), Bind("amq.direct", "a", "k"), Bind("amq.direct", "b", "#"))
        await client.declare(Bind("amq.fanout", "a", "1"), Bind("amq.fanout", "a", "2"), Bind("amq.fanout", "b"))
        await client.publish("amq.direct", "k", "direct")
        await client.publish("amq.fanout", "anything", "fanout")
        await client.publish("", "b", "default")
        routes = [(delivery.exchange, delivery.routing_key) for delivery in await client.drain("b")]
        assert routes == [("amq.fanout", "anything"), ("", "b")]
        assert bodies(await client.drain("a")) == ["direct", "fanout"]


async def test_headers_exchange(broker):
    wanted = {"kind": "pdf", "size": 1, "x-region": "eu"}
    messages = {"both": {"kind": "pdf", "size": Long(1)}, "one": {"size": 1}, "x": {"x-region": "eu"}, "every": wanted}
    expected = {"all": ["both", "every"], "any": ["both", "one", "every"], "all-with-x": ["every"]}
    async with Client.open(broker) as client:
        for mode in expected:
            await client.declare(Queue(mode), Bind("amq.headers", mode, arguments=wanted | {"x-match": mode}))
        for name, headers in messages.items():
            await client.publish("amq.headers", "", name, headers=headers)
        assert {mode: bodies(await client.drain(mode)) for mode in expected} == expected


async def test_alternate_exchanges_take_only_what_is_unroutable(broker):
    async with Client.open(broker) as client:
        await client.declare(
            Exchange("main", arguments={"alternate-exchange": "spare"}),
            Exchange("spare", arguments={"alternate-exchange": "main"}),
            *(Queue("known"), Bind("main", "known", "known"), Queue("rest"), Bind("spare", "rest", "*")),
        )
        confirms = [await client.publish("main", key, key) for key in ("known", "other", "two.words")]
        assert confirms == [Confirm.ACCEPTED, Confirm.ACCEPTED, Confirm.UNROUTABLE]
        assert [(stray.exchange, stray.body) for stray in await client.drain("rest")] == [("main", b"other")]


async def test_cc_and_bcc_add_keys_and_bcc_is_hidden(broker):
    async with Client.open(broker) as client:
        await client.declare(Queue("to"), Queue("cc"), Queue("bcc"))
        await client.publish("", "to", headers={"CC": ["cc", "to"], "BCC": ["bcc"]})
        for queue in "to", "cc", "bcc":
            [copy] = await client.drain(queue)
            assert (copy.routing_key, headers_of(copy)) == ("to", {"CC": ["cc", "to"]})


async def test_each_of_many_publications_gets_its_own_answer(broker):
    async with Client.open(broker) as client:
        await client.queue("open", QUORUM)
        await client.queue("full", CLASSIC | {"x-max-length": 0, "x-overflow": "reject-publish"})
        answers = {
            ("open", True): Confirm.ACCEPTED,
            ("nowhere", True): Confirm.UNROUTABLE,
            ("nowhere", False): Confirm.ACCEPTED,
            ("full", True): Confirm.REFUSED,
        }
        identical = Properties().encode(), b"same"
        publications = [Publication("", key, *identical, mandatory) for key, mandatory in answers] * 200
        assert await client.publish_all(publications) == list(answers.values()) * 200
        await client.holds("open", 200)


async def test_unbinding_and_deleting_stop_the_flow(broker):
    bind = Bind("events", "jobs", "#")
    async with Client.open(broker) as client:
        await client.declare(Exchange("events"), Queue("jobs"), bind, bind)
        assert await client.publish("events", "k") is Confirm.ACCEPTED
        for doomed in bind, Queue("jobs"), Exchange("events"):
            await client.declare(bind)
            await client.channel.delete(doomed)
            await client.channel.delete(doomed)
            await client.declare(Exchange("events"), Queue("jobs"))
            assert await client.publish("events", "k") is Confirm.UNROUTABLE


async def test_properties_and_large_bodies_arrive_intact(broker):
    headers = {"byte": Byte(1), "long": Long(1), "ms": Timestamp(1_700_000_000_000), "raw": RawString(b"\xff")}
    sent = Properties("text/plain", "gzip", headers, 2, 3, "id", "reply", "60000", "m", 5, "type", "guest", "app")
    body = bytes(range(256)) * 2000
    async with Client.open(broker) as client:
        await client.queue("jobs", QUORUM)
        await client.publish_all([Publication("", "jobs", sent.encode(), body)])
        delivery = await client.next("jobs")
        received = Properties.decode(delivery.properties)
        received.headers.pop("x-delivery-count", None)  # 3.10 adds it to whatever is fetched.
        assert (received, delivery.body) == (sent, body)
        assert {name: type(value) for name, value in received.headers.items()} == {
            name: type(value) for name, value in headers.items()
        }


async def test_bad_publications_close_the_channel(broker):
    cases = [
        ("missing", "", {}, 404, "no exchange 'missing'"),
        ("", "", {"expiration": "soon"}, 406, "invalid expiration 'soon': no_integer"),
        ("", "", {"user_id": "other"}, 406, "user_id property set to 'other'"),
        ("", "", {"headers": {"CC": "one"}}, 406, "unacceptable_type_in_header"),
    ]
    if broker.version >= (4, 0):
        cases.append(("", "x" * (2**24 + 1), {}, 406, "message size 16777217 is larger than configured max size"))
    for exchange, body, properties, code, text in cases:
        async with Client.open(broker) as client:
            with pytest.raises(Refusal, match=text) as refused:
                await client.publish(exchange, "key", body, **properties)
            assert refused.value.code == code
            assert not client.connection.closed.done()


async def test_the_latest_broker_allows_two_hashes_in_a_pattern(broker):
    async with Client.open(broker) as client:
        await client.declare(Queue("q"), Bind("amq.topic", "q", "#.a.#"))
        if client.version >= (4, 3):
            with pytest.raises(Refusal, match="uses 3 '#' wildcards, at most 2 are allowed"):
                await client.declare(Bind("amq.topic", "q", "#.a.#.#"))
        else:
            assert await client.publish("amq.topic", "a") is Confirm.ACCEPTED
