"""Keeps text from users and messages inert wherever it is shown."""

import re

# Control characters, line separators, bidirectional overrides and lone surrogates.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spell out, as Python escapes, every character that a terminal or log reader would act on, bar those in `keep`."""
    return _ACTIVE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def clip(text: str, size: int) -> str:
    """At most `size` bytes of `text` as UTF-8, cut on a character boundary."""
    return text[:size].encode(errors="backslashreplace")[:size].decode(errors="ignore")
