"""A file as editors save it and people type it gives the same plan, or a message that names the cause."""

import pytest

from binder.config import load
from binder.topology import plan
from tests.config.reading import one, read, refusal

SAMPLES = {
    "application.yaml": """\
spring:
  cloud:
    stream:
      bindings:
        bill-in-0:
          destination: orders
          group: billing
      rabbit.bindings.bill-in-0.consumer:
        auto-bind-dlq: true
        ttl: 5000
""",
    "application.properties": """\
spring.cloud.stream.bindings.bill-in-0.destination=orders
spring.cloud.stream.bindings.bill-in-0.group=billing
spring.cloud.stream.rabbit.bindings.bill-in-0.consumer.auto-bind-dlq=true
spring.cloud.stream.rabbit.bindings.bill-in-0.consumer.ttl=5000
""",
}
HARMLESS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "capitals": lambda text: text.upper().replace("ORDERS", "orders").replace("BILLING", "billing").encode(),
    "spaces after numbers and flags": lambda text: text.replace("true", "true  ").replace("5000", "5000 ").encode(),
    "accents in a comment": lambda text: f"# déjà vu\n{text}".encode(),
}


@pytest.fixture
def planned(tmp_path):
    def save_and_plan(name, content):
        (tmp_path / name).write_bytes(content)
        return plan(load(tmp_path / name, environ={}))

    return save_and_plan


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("variant", HARMLESS)
def test_the_same_plan(planned, name, variant):
    expected = plan(read("bindings: {orders: {group: billing, consumer: {auto-bind-dlq: true, ttl: 5000}}}"))
    assert planned(name, HARMLESS[variant](SAMPLES[name])) == expected


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("application.yaml", "utf-8"), ("application.yaml", "utf-16"), ("application.properties", "latin-1")],
)
def test_accents_in_the_encoding_that_spring_reads(planned, name, encoding):
    topology = planned(name, SAMPLES[name].replace("billing", "équipe").encode(encoding))
    assert topology.queues[0].name == "orders.équipe"


def test_trailing_spaces_mean_nothing_in_yaml(planned):
    text = SAMPLES["application.yaml"]
    assert planned("a.yaml", text.replace("\n", "  \n").encode()) == planned("a.yaml", text.encode())


@pytest.mark.parametrize(
    ("name", "group", "encoding", "words"),
    [
        ("application.yaml", "équipe", "latin-1", ":7: not UTF-8"),
        ("application.properties", "équipe", "utf-8", ":2: the value for 'group' is saved as UTF-8"),
        ("application.properties", "billing ", "utf-8", ":2: the value for 'group' ends in a space"),
        ("application.properties", "billing", "utf-16", "not ISO-8859-1"),
        ("application.yaml", "no", "utf-8", ":7: the value for 'group' is a boolean or a number to YAML"),
        ("application.yaml", "010", "utf-8", ":7: the value for 'group' is a boolean or a number to YAML"),
        ("application.yaml", "1.10", "utf-8", ":7: the value for 'group' is a boolean or a number to YAML"),
    ],
)
def test_what_spring_would_read_as_another_name_is_refused(planned, name, group, encoding, words):
    assert words in refusal(planned, name, SAMPLES[name].replace("billing", group).encode(encoding))


@pytest.mark.parametrize("group", ["no", "010", "1.10"])
def test_the_short_form_takes_a_name_as_it_is_written(group):
    assert one(f"group: {group}").group == group


@pytest.mark.parametrize("start", ["bindings", "spring.cloud.stream.rabbit.bindings"])
def test_an_unquoted_hash_is_not_taken_for_an_empty_key(start):
    message = refusal(read, f"{start}:\n  a-in-0:\n    consumer:\n      binding-routing-key: #\n")
    assert message.startswith("f.yaml:4: ") and 'write "#"' in message


def test_a_file_with_no_bindings_is_reported():
    assert read("").notices == ("f.yaml: there are no RabbitMQ bindings in the configuration",)


def test_a_missing_file_is_named(tmp_path):
    assert "absent.yaml: cannot read the configuration" in refusal(load, tmp_path / "absent.yaml")
