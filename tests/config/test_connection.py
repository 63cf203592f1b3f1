import pytest

from binder.config import connection_from_url
from tests.config.reading import read, refusal

SECRET = "hunter2"


def connection(keys, **options):
    return read(f"rabbitmq: {{{keys}}}\nbindings: {{}}", **options).connection


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("amqp://localhost", "amqp://guest@localhost:5672/"),
        ("amqp://h/", "amqp://guest@h:5672/"),
        ("amqp://h/%2F", "amqp://guest@h:5672/"),
        ("amqps://u:p@h/shop", "amqps://u@h:5671/shop"),
        ("amqp://u:p@a:1/v,amqp://x:y@b:2/w", "amqp://u@a:1,b:2/v"),
        ("a:1, [::1]", "amqp://guest@a:1,[::1]:5672/"),
        ("memory://", "memory://"),
    ],
)
def test_urls(url, shown):
    assert str(connection_from_url(url)) == shown


def test_a_password_needs_no_escapes_but_for_percent():
    assert connection_from_url("amqp://u:a@b/c#,%25@h").password.get_secret_value() == "a@b/c#,%"


def test_the_option_beats_the_variable_which_beats_the_file():
    environ = {"BINDER_BROKER": "amqp://variable"}
    found = [
        connection("host: file", **options)
        for options in ({}, {"environ": environ}, {"environ": environ, "broker": "amqp://option"})
    ]
    assert [each.addresses[0].host for each in found] == ["file", "variable", "option"]


def test_the_first_address_beats_the_separate_keys():
    found = connection("addresses: ['amqp://u:p@a/v', 'b:1'], username: x, virtual-host: y, requested-heartbeat: 2m")
    assert (str(found), found.heartbeat) == ("amqp://u@a:5672,b:1/v", 120)


def test_tls_verifies_by_default_and_a_pem_file_implies_it():
    found = connection("host: h, ssl: {ca-file: ca.pem}")
    assert found.addresses[0].port == 5671
    assert found.ssl.enabled and found.ssl.verify_hostname and found.ssl.validate_server_certificate


def test_a_pem_bundle_is_read():
    tls = read("""
        spring:
          rabbitmq.ssl.bundle: mq
          ssl.bundle.pem.mq:
            truststore.certificate: file:ca.pem
            keystore: {certificate: client.pem, private-key: client.key}
    """).connection.ssl
    assert (tls.enabled, tls.ca_file, tls.certificate_file, tls.key_file) == (
        True,
        "ca.pem",
        "client.pem",
        "client.key",
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("ssl: {enabled: true, trust-store: trust.jks}", "binder reads PEM"),
        ("ssl: {key-file: client.key}", "needs its certificate"),
        (f"ssl: {{enabled: true}}, addresses: 'amqp://u:{SECRET}@h'", "write amqps://"),
        (f"addresses: 'http://u:{SECRET}@h'", "cannot be read"),
        (f"addresses: 'amqp://u:{SECRET}'", "cannot be read"),
        (f"addresses: 'amqp://u:{SECRET}@h:99999'", "port"),
        (f"host: 'amqp://u:{SECRET}@h'", "use 'addresses'"),
        (f"port: 'amqp://u:{SECRET}@h'", "'port' must"),
        (f"password: '${{{SECRET}}}'", "a placeholder has no value"),
        (f"password: a,{SECRET}", "unknown key"),
        (f"password: *{SECRET}", "quote a value"),
        (f'password: "{SECRET}', "not valid YAML"),
    ],
)
def test_a_refusal_names_the_cause_and_never_the_password(keys, words):
    message = refusal(connection, keys)
    assert message.startswith("f.yaml:") and words in message
    assert SECRET not in message


def test_settings_do_not_show_the_password():
    settings = read(f"rabbitmq: {{addresses: 'amqp://u:{SECRET}@h'}}\nbindings: {{a: }}")
    assert SECRET not in f"{settings!r} {settings.connection!r} {settings.connection}"


def test_a_missing_password_matters_only_to_whoever_connects():
    settings = read("rabbitmq: {password: '${MQ_PASSWORD}'}\nbindings: {a: }")
    assert list(settings.bindings) == ["a"]
    assert "${MQ_PASSWORD} has no value" in refusal(lambda: settings.connection)
