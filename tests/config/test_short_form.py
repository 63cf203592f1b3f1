import pytest

from binder.errors import UnknownBindingError
from tests.config.reading import one, read, refusal


def test_a_default_and_an_override_are_both_kept():
    consumer = (
        read("""
        default:
          consumer: {prefetch: 7, quorum: {enabled: true}, queue-binding-arguments: {a: 1}}
        bindings:
          orders:
            group: g
            consumer: {max-attempts: 5, quorum: {delivery-limit: 2}, queue-binding-arguments: {b.c: 2}}
    """)
        .bindings["orders"]
        .consumer
    )
    assert (consumer.prefetch, consumer.max_attempts) == (7, 5)
    assert (consumer.quorum.enabled, consumer.quorum.delivery_limit) == (True, 2)
    assert consumer.queue_binding_arguments == {"a": "1", "b.c": "2"}


@pytest.mark.parametrize(
    ("line", "nearest"),
    [
        ("consumer: {max_atempts: 1}", "consumer.max-attempts"),
        ("max-attempts: 1", "consumer.max-attempts"),
        ("consumer: {delivery-limit: 2}", "consumer.quorum.delivery-limit"),
        ("consumer: {group: g}", "group"),
        ("gruop: g", "group"),
        ("consumer: {required-groups: g}", "producer.required-groups"),
    ],
)
def test_a_misspelt_or_misplaced_key_names_its_line_and_the_nearest_key(line, nearest):
    message = refusal(read, f"bindings:\n  orders:\n    {line}")
    assert message.startswith("f.yaml:3: unknown key")
    assert message.endswith(f"the nearest valid key is '{nearest}'")


def test_a_misspelt_section_is_refused():
    assert "f.yaml:1: unknown key 'bindngs'; the nearest valid key is 'bindings'" in refusal(read, "bindngs:\n  a: {}")


@pytest.mark.parametrize("second", ["max-attempts", "maxAttempts"])
def test_a_duplicate_key_is_refused_however_it_is_spelt(second):
    message = refusal(read, f"bindings:\n  a:\n    consumer:\n      max-attempts: 1\n      {second}: 2")
    assert message.startswith("f.yaml:5: duplicate key")
    assert message.endswith("4")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("prefetch: many", "'consumer.prefetch' must be a valid integer, not 'many'"),
        ("prefetch: 0", "must be greater than or equal to 1"),
        ("prefetch: 010", "leading zero"),
        ("auto-bind-dlq: perhaps", "must be true or false"),
        ("ttl: soon", "must be a time"),
        ("acknowledge-mode: late", "'auto', 'manual' or 'none'"),
        ("consumer-priority: high", "or 'staggered'"),
        ("error-queue: ''", "write null"),
        ("quorum: true", "takes a block of keys"),
        ("prefetch: [1, 2]", "takes a single value"),
    ],
)
def test_a_bad_value_is_explained(keys, words):
    message = refusal(one, f"consumer: {{{keys}}}")
    assert message.startswith("f.yaml:2: ")
    assert words in message


@pytest.mark.parametrize(
    ("keys", "attempts", "deliveries"),
    [
        ("", 3, 1),
        ("maxRetries: 0", 3, 1),
        ("maxRetries: 3", 1, 3),
        ("retryDelay: 500", 1, 3),
        ("max-retries: 3, max-attempts: 3", 3, 3),
        ("max-retries: 1, retry-delay: 500", 3, 1),
    ],
)
def test_the_defaults_of_the_two_retry_layers_depend_on_each_other(keys, attempts, deliveries):
    consumer = one(f"group: g, consumer: {{{keys}}}").consumer
    assert (consumer.max_attempts, consumer.max_retries) == (attempts, deliveries)


def test_times_take_units():
    delays = one("group: g, consumer: {retry-delay: [250, 5s, 2m, 1h, 1d, PT1.5S]}").consumer.retry_delay
    assert delays == (250, 5000, 120_000, 3_600_000, 86_400_000, 1500)


def test_only_null_turns_the_error_queue_off_and_it_holds_for_both_sides():
    binding = one("consumer: {error-queue: null}")
    assert (binding.consumer.error_queue, binding.producer.error_queue) == (None, None)
    assert one("").consumer.error_queue == "errors"


def test_direction_comes_from_the_bindings_own_keys():
    bindings = read("""
        default: {consumer: {prefetch: 2}}
        bindings:
          a.grouped: {group: g}
          b.listening: {consumer: {}}
          c.bare:
          d-in-0: {}
          e-out-0: {group: g}
    """).bindings
    assert [name for name, each in bindings.items() if each.is_consumer] == ["a.grouped", "b.listening", "d-in-0"]
    assert bindings["c.bare"].destination == "c.bare"


@pytest.mark.parametrize(
    ("keys", "expected"), [("group: g", "raise"), ("", "keep"), ("producer: {required-groups: g}", "raise")]
)
def test_an_unroutable_send_raises_where_a_group_is_named(keys, expected):
    assert one(keys).producer.on_unroutable == expected


def test_anchors_can_be_kept_under_a_key_of_ones_own():
    settings = read("""
        x-safe: &safe {auto-bind-dlq: true, max-attempts: 1}
        bindings:
          a: {group: g, consumer: {<<: *safe, maxAttempts: 2}}
    """)
    binding = settings.bindings["a"]
    assert (binding.consumer.auto_bind_dlq, binding.consumer.max_attempts) == (True, 2)
    assert [binding.cause(f"consumer.{key}").origin.line for key in ("auto-bind-dlq", "max-attempts")] == [1, 3]
    assert binding.cause("consumer.ttl").is_default


class TestFindingABinding:
    SETTINGS = """
        spring.cloud.stream.bindings:
          run1-in-0: {destination: "${env:dev.}jobs", group: g}
          run2-in-0: {destination: "${env:dev.}jobs", group: g}
          publish-out-0: {destination: "${env:dev.}jobs"}
          bill-in-0: {destination: orders, group: billing}
          ship-in-0: {destination: orders, group: shipping}
    """

    @pytest.mark.parametrize(
        ("name", "found"),
        [
            ("run1-in-0", ["run1-in-0"]),
            ("bill", ["bill-in-0"]),
            ("dev.jobs", ["run1-in-0", "run2-in-0"]),
            ("jobs", ["run1-in-0", "run2-in-0"]),
        ],
    )
    def test_by_name_function_or_destination(self, name, found):
        assert [each.name for each in read(self.SETTINGS).consumers(name)] == found

    def test_a_send_looks_among_producers(self):
        assert read(self.SETTINGS).producer("jobs").name == "publish-out-0"

    def test_an_unknown_name_lists_the_candidates_nearest_first(self):
        with pytest.raises(UnknownBindingError, match=r"no consumer binding matches 'shipp-in-0'; there are ship-in-0"):
            read(self.SETTINGS).consumers("shipp-in-0")
        with pytest.raises(UnknownBindingError, match=r"'nope'; there are publish-out-0 \(dev.jobs\)$"):
            read(self.SETTINGS).producer("nope")

    def test_an_ambiguous_name_lists_the_candidates(self):
        with pytest.raises(UnknownBindingError, match=r"several consumer bindings.*bill-in-0.*ship-in-0"):
            read(self.SETTINGS).consumers("orders")
