import json

import pytest

from binder.config import load
from tests.config.reading import read, refusal

STREAM = "spring.cloud.stream"


def properties(*lines, **options):
    return read("\n".join(f"{STREAM}.{line}" for line in lines), "f.properties", **options)


def test_nested_dotted_bracketed_and_relaxed_keys_mix():
    binding = read("""
        spring.cloud:
          stream:
            bindings:
              "[a.b-in-0]": {destination: d, consumer.maxAttempts: 4}
            rabbit.bindings.[a.b-in-0].consumer:
              AUTO_BIND_DLQ: "on"
              acknowledgeMode: MANUAL
    """).bindings["a.b-in-0"]
    consumer = binding.consumer
    assert (consumer.max_attempts, consumer.auto_bind_dlq, consumer.acknowledge_mode) == (4, True, "manual")


def test_properties_have_continuations_escapes_lists_and_lines():
    binding = read(
        f"# note\n{STREAM}.bindings.p-out-0.destination = caf\\u00e9\\\n   .x\n"
        f"{STREAM}.bindings.p-out-0.producer.required-groups[1]: b\n"
        f"{STREAM}.bindings.p-out-0.producer.required-groups[0] a\n",
        "f.properties",
    ).bindings["p-out-0"]
    assert (binding.destination, binding.producer.required_groups) == ("café.x", ("a", "b"))
    assert str(binding.cause("producer.required-groups").origin) == "f.properties:4"


def test_unknown_and_misplaced_keys_are_ignored_and_reported_with_their_lines():
    settings = properties(
        "bindings.a-in-0.group=g",
        "bindings.a-in-0.consumer.auto-bind-dlq=true",
        "bindings.a-in-0.consumer.max-atempts=1",
    )
    assert not settings.bindings["a-in-0"].consumer.auto_bind_dlq
    misplaced, misspelt = settings.notices
    assert misplaced.startswith("f.properties:2: ") and "rabbit.bindings" in misplaced
    assert misspelt.startswith("f.properties:3: ") and "'consumer.max-attempts'" in misspelt


def test_binders_own_keys_go_in_either_block():
    settings = properties(
        "bindings.a-in-0.group=g",
        "bindings.a-in-0.consumer.max-retries=4",
        "rabbit.bindings.a-in-0.consumer.audit-enabled=true",
    )
    consumer = settings.bindings["a-in-0"].consumer
    assert (consumer.max_retries, consumer.audit_enabled, settings.notices) == (4, True, ())


@pytest.mark.parametrize(
    "line",
    [
        "bindings.a-in-0.error-handler-definition=onError",
        "bindings.a-in-0.consumer.retry-template-name=bean",
        "bindings.a-in-0.consumer.header-mode=embeddedHeaders",
        "rabbit.bindings.a-in-0.consumer.container-type=stream",
    ],
)
def test_a_key_that_binder_cannot_obey_matters_only_on_a_binding_in_use(line):
    settings = properties("bindings.b-in-0.group=g", line)
    assert settings.consumers("b")
    assert refusal(settings.consumers, "a").startswith("f.properties:2: ")


def test_a_null_error_queue_counts_even_as_a_bindings_first_key():
    settings = read(f"{STREAM}.bindings.a-in-0: {{consumer.error-queue: null, group: g}}")
    assert settings.bindings["a-in-0"].consumer.error_queue is None


def test_functions_compose_and_bindings_take_aliases():
    settings = read("""
        spring.cloud.function.definition: pack|label; audit
        spring.cloud.stream:
          function.bindings.audit-in-0: trail
          bindings:
            packlabel-in-0: {destination: accepted}
            trail: {destination: everything}
    """)
    assert settings.consumers("pack|label")[0].destination == "accepted"
    assert settings.consumers("audit")[0].destination == "everything"
    assert settings.producer("packlabel-out-0").destination == "packlabel-out-0"


def test_each_binder_has_its_own_broker_and_kafka_does_no_harm():
    settings = read("""
        spring:
          datasource.url: ${MISSING}
          rabbitmq: {host: main, username: app}
          cloud.stream:
            default-binder: near
            kafka.binder.brokers: ${MISSING}
            binders:
              near: {type: rabbit}
              far: {type: rabbit, environment.spring.rabbitmq.host: remote}
              alone: {type: rabbit, inherit-environment: false}
              log: {type: kafka}
            bindings:
              a-in-0: {group: g}
              b-in-0: {binder: far}
              c-in-0: {binder: alone}
              d-in-0: {binder: log, destination: "${MISSING}"}
    """)
    assert {name: str(each.connection) for name, each in settings.bindings.items()} == {
        "a-in-0": "amqp://app@main:5672/",
        "b-in-0": "amqp://app@remote:5672/",
        "c-in-0": "amqp://guest@localhost:5672/",
    }
    assert "is a kafka binding" in refusal(settings.consumers, "d")


class TestPlaceholders:
    @pytest.mark.parametrize(
        ("written", "expected"),
        [
            ("${app.name}", "shop"),
            ("${app.Na-me}", "shop"),
            ("${app.missing:}x", "x"),
            ("${a:${b:deep:er}}", "deep:er"),
            ("${app.${app.which}}", "shop"),
            ("${app.region}.${app.name}", "eu.shop"),
        ],
    )
    def test_resolve(self, written, expected):
        text = f"app: {{name: shop, which: name, region: us}}\n{STREAM}.bindings.a-in-0.destination: '{written}'"
        assert read(text, environ={"APP_REGION": "eu"}).bindings["a-in-0"].destination == expected

    def test_an_unresolved_one_is_an_error_once_the_value_is_used(self):
        settings = properties("bindings.a-in-0.group=g", "bindings.b-in-0.group=${TEAM}")
        assert settings.consumers("a")
        assert refusal(settings.consumers, "b").startswith("f.properties:2: ${TEAM} has no value")


class TestEnvironment:
    @pytest.mark.parametrize("tail", ["RUNIN0_CONSUMER_MAXATTEMPTS", "RUN_IN_0_CONSUMER_MAX_ATTEMPTS"])
    def test_beats_the_file(self, tail):
        variable = f"SPRING_CLOUD_STREAM_BINDINGS_{tail}"
        binding = properties("bindings.run-in-0.consumer.max-attempts=2", environ={variable: "9"}).bindings["run-in-0"]
        assert binding.consumer.max_attempts == 9
        assert str(binding.cause("consumer.max-attempts").origin) == variable

    def test_application_json_beats_single_variables(self):
        environ = {
            "SPRING_RABBITMQ_HOST": "variable",
            "SPRING_APPLICATION_JSON": json.dumps({"spring": {"rabbitmq.host": "json"}}),
        }
        assert properties("bindings.a.group=g", environ=environ).connection.addresses[0].host == "json"

    def test_gives_the_instance_index(self):
        lines = ("bindings.a-in-0.group=g", "bindings.a-in-0.consumer.partitioned=true")
        assert properties(*lines, environ={"INSTANCE_INDEX": "3"}).bindings["a-in-0"].consumer.partitions == (3,)
        assert refusal(properties, *lines, environ={"INSTANCE_INDEX": "x"}).startswith("INSTANCE_INDEX: ")


class TestProfiles:
    DOCUMENTS = f"""
        {STREAM}.bindings.a-in-0.group: base
        spring.profiles.group.cloud: prod, eu
        ---
        spring.profiles: old
        {STREAM}.bindings.a-in-0.group: old
        ---
        spring.config.activate.on-profile: prod & (eu | !test)
        {STREAM}.bindings.a-in-0.group: production
    """

    @pytest.mark.parametrize(
        ("profiles", "group"),
        [
            ([], "base"),
            (["old"], "old"),
            (["prod"], "production"),
            (["prod", "test"], "base"),
            (["cloud,test"], "production"),
        ],
    )
    def test_pick_documents(self, profiles, group):
        assert read(self.DOCUMENTS, profiles=profiles).bindings["a-in-0"].group == group

    def test_come_from_the_environment(self):
        assert read(self.DOCUMENTS, environ={"SPRING_PROFILES_ACTIVE": "old"}).bindings["a-in-0"].group == "old"

    def test_one_that_matches_nothing_is_reported(self):
        assert "the profile 'prd'" in read(self.DOCUMENTS, profiles=["prd"]).notices[0]

    def test_files_lie_over_each_other_in_either_spelling(self, tmp_path):
        files = {
            "application.yaml": f"spring.config.import: extra.yaml,optional:absent.yaml\n{STREAM}.bindings.a:\n"
            "  {destination: base, group: base, content-type: base, consumer.concurrency: 1}",
            "extra.yaml": f"{STREAM}.bindings.a: {{group: imported, content-type: imported}}",
            "application-dev.properties": f"{STREAM}.bindings.a.content-type=dev",
            "local.yaml": "bindings: {a: {consumer: {concurrency: 5}}}",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        binding = load(tmp_path / "application.yaml", tmp_path / "local.yaml", profiles=["dev"], environ={}).bindings[
            "a"
        ]
        assert (binding.destination, binding.group, binding.content_type) == ("base", "imported", "dev")
        assert binding.consumer.concurrency == 5


def test_a_compositions_binding_may_be_written_with_its_bar():
    settings = read("""
        spring.cloud:
          function.definition: enrich|price
          stream.bindings:
            enrich|price-in-0: {destination: orders, group: shop}
            enrich|price-out-0: {destination: priced}
    """)
    assert [binding.destination for binding in settings.consumers("enrich|price")] == ["orders"]
    assert settings.producer("enrich|price").destination == "priced"


@pytest.mark.parametrize("members", ["eu", "[eu]"])
def test_a_profile_group_is_a_known_profile(members):
    text = f"spring.profiles.group.prod: {members}\n{STREAM}.bindings.a-in-0.group: g"
    assert read(text, profiles=["prod"]).notices == ()
