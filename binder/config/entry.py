"""One key of one source, with the place it was written."""

import re
from functools import lru_cache
from typing import NamedTuple

from binder.errors import ConfigurationError
from binder.text import printable

type KeyPath = tuple[str, ...]

_SEGMENT = re.compile(r"\[([^\]]*)\]|([^.\[]+)")


class Origin(NamedTuple):
    """A line of a file. An environment variable or an option has its name as `file`, and no line."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return printable(self.file if self.line is None else f"{self.file}:{self.line}")

    def error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(self.says(problem))

    def says(self, problem: str) -> str:
        return f"{self}: {printable(problem)}"


class Entry(NamedTuple):
    path: KeyPath
    """As it was spelt. A list item's segment is its index."""
    text: str | None
    """None for a line that only opens a block."""
    origin: Origin
    is_null: bool = False
    doubt: str | None = None
    """Why Java would not read `text` as it looks, where that is so."""


type Document = list[Entry]


@lru_cache(maxsize=65536)
def relax(name: str) -> str:
    """The form in which `maxRetries`, `max-retries` and `MAX_RETRIES` are one name."""
    return name.strip().lower().replace("-", "").replace("_", "")


def relax_path(path: KeyPath) -> KeyPath:
    return tuple(map(relax, path))


@lru_cache(maxsize=65536)
def split_key(key: str) -> KeyPath:
    """The segments of `a.b[0].[c.d]`: dots separate, except inside brackets."""
    return tuple(bracketed or bare for bracketed, bare in _SEGMENT.findall(key)) or (key,)


def split_list(text: str, separator: str = ",") -> list[str]:
    return [item for part in text.split(separator) if (item := part.strip())]
