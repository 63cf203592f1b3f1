"""The fenced blocks of a page. One with a `title` that is a file name is that file."""

import re
from typing import NamedTuple

from tests.support.services import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str
    text: str


def blocks_of(page):
    return [Block(*found) for found in _FENCED.findall(page.read_text())]
