"""Short ways to load a configuration from text, with no environment but the one given."""

from textwrap import dedent

import pytest
from hypothesis import HealthCheck, settings

from binder.config import load_text
from binder.errors import ConfigurationError

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)


def read(text, name="f.yaml", environ=None, **options):
    return load_text(dedent(text).lstrip("\n"), name, environ=environ or {}, **options)


def one(block, **options):
    """The short-form binding `orders`, with these keys."""
    return read(f"bindings:\n  orders: {{{block}}}", **options).bindings["orders"]


def refusal(function, *arguments, **options):
    with pytest.raises(ConfigurationError) as caught:
        function(*arguments, **options)
    return str(caught.value)
