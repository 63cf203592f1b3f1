"""The `binder_kit` fixture, which pytest finds by itself once binder is installed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from binder.testing import Kit


@pytest.fixture
def binder_kit() -> Iterator[Callable[..., Kit]]:
    """Takes the arguments of `binder.testing.Kit`, and gives one that is running until the test ends."""
    from binder.testing import Kit

    with ExitStack() as kits:

        def start(*files: Any, **options: Any) -> Kit:
            return kits.enter_context(Kit(*files, **options))

        yield start
