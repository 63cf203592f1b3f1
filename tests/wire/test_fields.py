"""Header tables and properties: seeded round trips, agreement with another client, and damaged input."""

import random
import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pika
import pytest

from binder.errors import InvalidPayloadError
from binder.wire import fields
from binder.wire.fields import MAX_DEPTH, Long, Opaque, RawString, Timestamp, decode_table, encode_table
from binder.wire.properties import Properties

SEEDS = range(5)
WIDTHS = {"b": 1, "B": 1, "s": 2, "u": 2, "I": 4, "i": 4, "l": 8, "T": 8, "D": 5, "V": 0}


def sized(data):
    return len(data).to_bytes(4) + data


def wire_value(dice, depth):
    """Written from the specification, with no help from the code under test."""
    code = dice.choice([*WIDTHS, *"tfdSSx", *("FA" if depth < 4 else "")])
    match code:
        case "t":
            data = bytes([dice.randrange(2)])
        case "f" | "d":
            data = struct.pack(">" + code, dice.choice([dice.uniform(-1e9, 1e9), -0.0, float("inf")]))
        case "S" | "x":
            data = sized(dice.choice([dice.randbytes(dice.randrange(9)), "é😀\0".encode()]))
        case "T":
            data = dice.getrandbits(dice.choice([31, 38, 41, 64])).to_bytes(8)
        case "F":
            data = wire_table(dice, depth + 1)
        case "A":
            data = sized(b"".join(wire_value(dice, depth + 1) for _ in range(dice.randrange(4))))
        case _:
            data = dice.choice([dice.randbytes(WIDTHS[code]), bytes(WIDTHS[code]), b"\xff" * WIDTHS[code]])
    return code.encode() + data


def wire_table(dice, depth=0):
    names = dict.fromkeys(dice.randbytes(dice.choice([0, 1, 5, 255])) for _ in range(dice.randrange(6)))
    return sized(b"".join(bytes([len(name)]) + name + wire_value(dice, depth) for name in names))


def random_properties(dice):
    values = {
        "headers": {"n": dice.randrange(100), "nested": {"list": ["é", True, None]}},
        "delivery_mode": dice.choice([1, 2]),
        "priority": dice.randrange(256),
        "timestamp": dice.getrandbits(63),
    }
    text = ["", "é" * 127, "plain"]
    return {name: values.get(name, dice.choice(text)) for name in Properties.__match_args__ if dice.random() < 0.5}


@pytest.mark.parametrize("seed", SEEDS)
def test_any_legal_table_encodes_to_the_bytes_it_came_from(seed):
    dice = random.Random(seed)
    for _ in range(500):
        data = wire_table(dice)
        table, end = decode_table(b"??" + data + b"??", 2)
        assert (encode_table(table), end) == (data, len(data) + 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_properties_agree_with_pika_in_both_directions(seed):
    dice = random.Random(seed)
    for _ in range(200):
        values = random_properties(dice)
        assert Properties.decode(b"".join(pika.BasicProperties(**values).encode())) == Properties(**values)
        theirs = pika.BasicProperties().decode(Properties(**values).encode())
        assert {name: value for name, value in vars(theirs).items() if value is not None} == values


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_properties_raise_a_plain_error_or_decode_to_something_stable(seed):
    """A broker never sends these, but a file from `dlq purge --save` can hold them."""
    dice = random.Random(seed)
    outcomes = set()
    for _ in range(2000):
        data = bytearray(b"\xa0\x80\x01x" + wire_table(dice) + b"\x02id")
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(data))
            data[at : at + dice.randrange(2)] = dice.randbytes(dice.randrange(3))
        try:
            encoded = Properties.decode(bytes(data)).encode()
        except LookupError, struct.error, InvalidPayloadError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert Properties.decode(encoded).encode() == encoded
    assert outcomes == {"refused", "read"}


def test_deep_nesting_is_carried_without_being_parsed():
    value = b"V"
    for _ in range(5000):
        value = b"A" + sized(value)
    data = sized(b"\x01a" + value)
    table, _ = decode_table(data)
    innermost = table["a"]
    for _ in range(MAX_DEPTH):
        [innermost] = innermost
    assert isinstance(innermost, Opaque) and encode_table(table) == data


class Colour(Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        (2**31 - 1, 2**31 - 1),
        (2**31, Long(2**31)),
        (-(2**31) - 1, Long(-(2**31) - 1)),
        (fields.Short(1), fields.Short(1)),
        ((1, "a"), [1, "a"]),
        (bytearray(b"a"), b"a"),
        ("\udcff", RawString(b"\xff")),
        (Colour.RED, "red"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (date(2026, 1, 2), "2026-01-02"),
        (datetime(2026, 1, 2, microsecond=5, tzinfo=UTC), datetime(2026, 1, 2, tzinfo=UTC)),
        (Timestamp(1_700_000_000_000), Timestamp(1_700_000_000_000)),
        (Decimal("1E+3"), Decimal(1000)),
    ],
)
def test_what_python_values_become(sent, received):
    value = decode_table(encode_table({"h": sent}))[0]["h"]
    assert (value, type(value)) == (received, type(received))


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [
        *(2**63, fields.Byte(128), object(), {1}, {1: 2}, "\ud800", circular()),
        *(Decimal("NaN"), Decimal("Infinity"), Decimal(2**31), Decimal("1e-300"), datetime(1960, 1, 1, tzinfo=UTC)),
    ],
)
def test_a_value_that_amqp_cannot_carry_is_refused(value):
    with pytest.raises(InvalidPayloadError, match=r"header '\w+' cannot be sent"):
        encode_table({"odd": value})


@pytest.mark.parametrize(
    ("name", "value"), [("message_id", "é" * 128), ("priority", 256), ("priority", -1), ("type", 1), ("timestamp", "1")]
)
def test_a_property_that_amqp_cannot_carry_is_named(name, value):
    with pytest.raises(InvalidPayloadError, match=f"the message's {name} cannot be sent"):
        Properties(**{name: value}).encode()
