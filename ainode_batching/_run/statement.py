"""The user's statement, and the SQL that a run makes of it.

IoTDB parses the statement. This module only finds the function's call and the placeholders.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from iotdb.ainode.core.inference.fleet.functions import fleet_functions
from iotdb.ainode.core.inference.fleet.tallies import SLICE_PARAMETER

from .._errors import CommandError
from .._sql.session import literal

_MAX_FILE_BYTES = 1 << 20
_SLICE = "{slice}"
_NOW = "{now}"
# What may follow the last column of an ORDER BY.
_ORDER_WORDS = (")", "asc", "desc", "nulls", "first", "last")
WHERE_SLICE_GOES = (
    "Join {slice} by AND to the conditions of data, as in "
    "data => (SELECT ... FROM readings WHERE {slice} AND time > {now} - 14d)."
)
# Blanks and comments, texts, quoted names, placeholders, words, and any other sign.
_TOKEN = re.compile(
    r"""(?P<blank>\s+|--[^\r\n]*|/\*.*?\*/)|'[^']*'|"[^"]*"|`[^`]*`"""
    r"|(?P<now>(?<![\w.])now\s*\(\s*\))|(?P<place>\{\s*\w*\s*\})|\w+|=>|.",
    re.DOTALL | re.IGNORECASE,
)


class FleetStatement:
    """One INSERT INTO that calls one fleet function. Making it raises CommandError.

    The text is cut into tokens. A word is a token that is neither blank nor a comment, and
    positions count words unless they say otherwise.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        matches = list(_TOKEN.finditer(text))
        self._tokens = [_normalized(match) for match in matches]
        self._token_of_word = [i for i, match in enumerate(matches) if not match["blank"]]
        self._drop_final_semicolons()
        self._words = [word.lower() for word in self.meaning]
        depth_changes = ((word == "(") - (word == ")") for word in self._words)
        self._depths = list(itertools.accumulate(depth_changes))
        self._check_form()
        self._call_start, self._call_end = self._find_call()
        self.function = self._words[self._call_start]
        self.arguments = self._find_arguments()
        """The position of each argument's name."""
        self._check_call()

    @classmethod
    def read(cls, file: Path) -> FleetStatement:
        """Read the statement from a UTF-8 file."""
        try:
            if file.stat().st_size > _MAX_FILE_BYTES:
                raise CommandError(
                    f"{file} is larger than {_MAX_FILE_BYTES >> 20} MiB. Name the file that holds "
                    "the job's one statement."
                )
            return cls(file.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise CommandError(f"Cannot read {file} as UTF-8 text: {error}") from None

    @property
    def meaning(self) -> list[str]:
        """The words as written, which stay the same when only comments and layout change."""
        return [self._tokens[i] for i in self._token_of_word]

    def insert(self, condition: str, now: str, run_slice: str) -> str:
        """Return the SQL for one slice, whose tally the node keeps under the name `run_slice`."""
        tokens = self._tokens_with({SLICE_PARAMETER.name: literal(run_slice)})
        return _filled(tokens, condition, now)

    def select(self, condition: str, now: str, arguments: Mapping[str, str]) -> str:
        """Return a query for the function's result, with these arguments added or replaced."""
        start = self._token_of_word[self._call_start]
        end = self._token_of_word[self._call_end] + 1
        call = self._tokens_with(arguments)[start:end]
        return _filled([*self._with_clause(), "SELECT * FROM ", *call], condition, now)

    def with_arguments(self, arguments: Mapping[str, str]) -> FleetStatement:
        """Return the statement with these arguments, as SQL, added or replaced."""
        return FleetStatement("".join(self._tokens_with(arguments)))

    def select_data(self, condition: str, now: str, max_rows: int) -> str:
        """Return a query for the latest rows of the function's data."""
        data = self._argument("data")
        depth = self._depths[self._call_start + 1]
        # Without an ORDER BY, the function has refused the statement.
        order = next(i for i in data if self._words[i] == "order" and self._depths[i] == depth)
        if self._words[data.start] == "table":
            # Of TABLE(name), only the name can follow FROM.
            relation = self._tokens_between(data.start + 2, order - 1)
        else:
            relation = self._tokens_between(data.start, order)
        ordering = [i for i in range(order, data.stop) if self._words[i] not in _ORDER_WORDS]
        time_column = self.meaning[ordering[-1]]
        latest = f" ORDER BY {time_column} DESC LIMIT {max_rows}"
        return _filled([*self._with_clause(), "SELECT * FROM ", *relation, latest], condition, now)

    def argument_text(self, name: str) -> str:
        """Return the SQL of one of the function's arguments, or "" if it is not given."""
        meaning = self.meaning
        return "".join(meaning[i] for i in self._argument(name))

    def _argument(self, name: str) -> range:
        """Return the positions of an argument's value."""
        if name not in self.arguments:
            return range(0)
        position = self.arguments[name]
        later_commas = (i - 1 for i in self.arguments.values() if i > position)
        return range(position + 2, min(later_commas, default=self._call_end))

    def _tokens_between(self, first_word: int, stop_word: int) -> list[str]:
        return self._tokens[self._token_of_word[first_word] : self._token_of_word[stop_word]]

    def _with_clause(self) -> list[str]:
        """Return the tokens of the WITH before the outermost SELECT, if there is one."""
        outer = [i for i, depth in enumerate(self._depths) if not depth and self._words[i] != ")"]
        start = next((i for i in outer if self._words[i] == "with"), None)
        stop = next((i for i in outer if self._words[i] == "select"), None)
        return self._tokens_between(start, stop) if start and stop else []

    def _tokens_with(self, arguments: Mapping[str, str]) -> list[str]:
        """Return the tokens with arguments added or replaced. Each token keeps its place."""
        tokens = self._tokens.copy()
        added = ""
        for name, value in arguments.items():
            if old_value := self._argument(name):
                start = self._token_of_word[old_value.start]
                end = self._token_of_word[old_value.stop]
                tokens[start:end] = [""] * (end - start)
                tokens[start] = value
            else:
                added += f", {name} => {value}"
        tokens[self._token_of_word[self._call_end]] = f"{added})"
        return tokens

    def _drop_final_semicolons(self) -> None:
        while self._token_of_word and self._tokens[self._token_of_word[-1]] == ";":
            semicolon = self._token_of_word.pop()
            del self._tokens[semicolon:]

    def _find_arguments(self) -> dict[str, int]:
        depth = self._depths[self._call_start] + 1
        return {
            self._words[i - 1].strip('"'): i - 1
            for i in range(self._call_start, self._call_end)
            if self._words[i] == "=>" and self._depths[i] == depth
        }

    def _check_call(self) -> None:
        # Before the call, {slice} can only be in a WITH that the call reads.
        has_with = "with" in self._words[: self._call_start]
        start = 0 if has_with else self._call_start
        if _SLICE not in self._words[start : self._call_end]:
            raise CommandError(f"The function's data has no {_SLICE}. {WHERE_SLICE_GOES}")
        if not self.arguments:
            raise CommandError(f"Name the arguments of {self.function}, as in data => (...).")

    def _check_form(self) -> None:
        words = self._words
        for word in words:
            if word in ("'", '"', "`"):
                raise CommandError(f"The statement has a {word} that is not closed.")
            if word.startswith("{") and word not in (_SLICE, _NOW):
                raise CommandError(
                    f"The statement has {word}, but the only placeholders are {_SLICE} and {_NOW}."
                )
        if ";" in words or words[:2] != ["insert", "into"]:
            raise CommandError("The file must hold one statement, which begins with INSERT INTO.")
        if min(self._depths) < 0 or self._depths[-1]:
            raise CommandError("The statement's parentheses do not match.")

    def _find_call(self) -> tuple[int, int]:
        """Return the positions of the function's name and of its closing parenthesis."""
        pairs = enumerate(itertools.pairwise(self._words))
        calls = [i for i, (word, after) in pairs if word in fleet_functions() and after == "("]
        if len(calls) != 1:
            raise CommandError(
                f"The statement must call one fleet function, such as fleet_forecast, and it "
                f"calls {len(calls)}."
            )
        return calls[0], self._depths.index(self._depths[calls[0]], calls[0] + 1)


def fill(sql: str, condition: str, now: str) -> str:
    """Fill in the placeholders of any SQL text."""
    return _filled([_normalized(token) for token in _TOKEN.finditer(sql)], condition, now)


def _normalized(token: re.Match[str]) -> str:
    """Return a token's text, with each placeholder in its one spelling."""
    # now() would differ from slice to slice, and when one is tried again.
    if token["now"]:
        return _NOW
    return re.sub(r"\s", "", token[0]).lower() if token["place"] else token[0]


def _filled(tokens: Sequence[str], condition: str, now: str) -> str:
    values = {_SLICE: f"({condition})", _NOW: f" {now} "}
    return "".join(values.get(token, token) for token in tokens)
