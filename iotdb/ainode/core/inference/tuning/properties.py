"""Reads a properties file by Java's rules, keeping each entry's line."""

from __future__ import annotations

import codecs
import json
from dataclasses import dataclass

import javaproperties

_AS_LATIN_1 = "ainode_batching.latin_1"


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    """Only the stray bytes, so that a comment in a legacy encoding spoils no value in UTF-8."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error(_AS_LATIN_1, _as_latin_1)


@dataclass(frozen=True)
class Property:
    key: str
    value: str
    line: int


def parse_properties(raw: bytes) -> list[Property]:
    """Raises ValueError, naming the line, for what Java could not read either."""
    # That function knows no JSON: it tells UTF-8 from UTF-16, with or without a BOM.
    text = raw.decode(json.detect_encoding(raw), _AS_LATIN_1)
    if "\0" in text:
        raise ValueError("line 1: this is not a text file in a known encoding; save it as UTF-8")
    found = []
    line = 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                # Editors leave a BOM in mid-file when two files are joined.
                key = element.key.strip().strip("\ufeff")
                found.append(Property(key, element.value.strip(), line))
            source = element.source
            line += source.count("\n") + source.count("\r") - source.count("\r\n")
    except javaproperties.InvalidUEscapeError:
        # The library's message would quote part of the value, which may be a password.
        raise ValueError(
            f"line {line}: \\u is not followed by four hex digits; "
            "write a backslash as \\\\ or use /"
        ) from None
    return found
