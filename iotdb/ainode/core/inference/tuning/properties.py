"""Reads a properties file by Java's rules, keeping each entry's line."""

from __future__ import annotations

import codecs
from dataclasses import dataclass

import javaproperties


@dataclass(frozen=True)
class Property:
    key: str
    value: str
    line: int


def parse_properties(raw: bytes) -> list[Property]:
    """Raises ValueError, naming the line, for what Java could not read either."""
    text = _decode(raw)
    if "\0" in text:
        raise ValueError("line 1: this is not a text file in a known encoding; save it as UTF-8")
    found, line = [], 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                # Editors leave a BOM in mid-file when two files are joined.
                key = element.key.strip().strip("\ufeff")
                found.append(Property(key, element.value.strip(), line))
            source = element.source
            line += source.count("\n") + source.count("\r") - source.count("\r\n")
    except javaproperties.InvalidUEscapeError as error:
        raise ValueError(f"line {line}: {error}; write a backslash as \\\\ or use /") from None
    return found


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    raw = raw.removeprefix(codecs.BOM_UTF8)
    # Line by line, so that one comment in a legacy encoding does not garble a UTF-8 value.
    return "".join(map(_decode_line, raw.splitlines(keepends=True)))


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1")
