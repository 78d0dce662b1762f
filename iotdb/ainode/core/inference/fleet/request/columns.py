"""Gives each column of the caller's data its role: the time, a key, a target or a covariate.

A column is known by its position. The columns of `covariate_data`, other than its keys and its
time, are numbered after the data's, and are called joined columns.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...api.errors import printable
from .covariate_data import COVARIATE_DATA, CovariateLayout, find_time, plain_name
from .invocation import BadArgument, DataColumn, Invocation, Text, split_outside_quotes

_NUMERIC_TYPES = {"INT32", "INT64", "FLOAT", "DOUBLE"}
_TEXT_TYPES = {"STRING", "TEXT"}
_TARGET_TYPES = {*_NUMERIC_TYPES, "BOOLEAN"}
_COVARIATE_TYPES = {*_TARGET_TYPES, *_TEXT_TYPES}
_PYTHON_TEXT_TYPES = {*_TEXT_TYPES, "OBJECT"}
# This is what pandas.read_csv calls a saved index, or the empty column after a trailing comma.
_NO_HEADER = re.compile(r"Unnamed: \d+")
_MAX_NAMES_IN_A_MESSAGE = 30
# Each possible key is sent with every frame, so a wide DataFrame must not send them all.
_MAX_POSSIBLE_KEYS = 8


class ColumnRoles:
    """Finds the time and the keys, and then hands out each other column at most once.

    Types are enforced only for SQL. A DataFrame's types promise little, so the Python client
    converts the columns that it is asked for, and names any value that it cannot convert.
    All methods raise BadArgument.
    """

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._sql = invocation.sql
        self._columns: list[DataColumn] = []
        self.names: list[str | None] = []
        self._by_exact_name: defaultdict[str, list[int]] = defaultdict(list)
        self._by_plain_name: defaultdict[str, list[int]] = defaultdict(list)
        for column in invocation.columns:
            self._add(column)
        self._joined: dict[int, int] = {}
        """For each joined column, its position in `covariate_data`."""
        self._shared_keys: dict[int, int] = {}
        """For each column of `covariate_data` that is a key, its index in `keys`."""

        self.time = self._find_time()
        self._taken = {self.time}
        self.keys = self._keys_from_order_by() if self._sql else self._take("keys", invocation.keys)
        self._taken.update(self.keys)
        self._joined_time = self._join_covariate_data() if invocation.covariate_columns else None

    def take_numbers(self, argument: str) -> list[int]:
        """Take the numeric or boolean columns that an argument names."""
        return self._take_typed(argument, _TARGET_TYPES, "numeric or boolean")

    def take_covariates(self, argument: str, may_repeat: Sequence[int] = ()) -> list[int]:
        """Take the covariates that an argument names. It may name those in `may_repeat` again."""
        self._taken.difference_update(may_repeat)
        columns = self._take_typed(argument, _COVARIATE_TYPES, "numeric, boolean or text")
        self._taken.update(may_repeat)
        return columns

    def take_remaining_joined(self) -> list[int]:
        """Take every column of `covariate_data` that can be a covariate and has no role yet."""
        free = [column for column in self._joined if column not in self._taken]
        columns = self._with_type(_COVARIATE_TYPES, free)
        self._taken.update(columns)
        return columns

    def take_remaining_numbers(self) -> list[int]:
        """Take every numeric column of the data that has no role yet."""
        free = self._free_columns()
        if not self._sql:
            free = [column for column in free if not _NO_HEADER.fullmatch(self.names[column] or "")]
        columns = self._with_type(_NUMERIC_TYPES, free)
        if not columns and not self._sql:
            # One stray value is enough for read_csv to make a whole column text.
            columns = self._with_type(_PYTHON_TEXT_TYPES, free)
        if any(self.names[column] is None for column in columns):
            raise BadArgument("A numeric column of the data has no name. Give it one with AS.")
        self._taken.update(columns)
        return columns

    def possible_keys(self, default_targets: Sequence[int]) -> list[int]:
        """Return the columns that may be keys which the caller forgot to name.

        These are the text columns without a role. In Python, whole numbers count too, even those
        among the `default_targets`.
        """
        if self._sql:
            return self._with_type(_TEXT_TYPES, self._free_columns())
        free = [column for column, name in enumerate(self.names) if name and self._is_free(column)]
        texts = self._with_type(_PYTHON_TEXT_TYPES, free)
        integers = self._with_type({"INT64"}, [*free, *default_targets])
        return [*texts, *integers][:_MAX_POSSIBLE_KEYS]

    def is_joined(self, column: int) -> bool:
        """Return whether the column comes from `covariate_data`."""
        return column in self._joined

    def is_boolean(self, column: int) -> bool:
        """Return whether the column holds booleans."""
        return self._columns[column].type == "BOOLEAN"

    def texts_among(self, columns: Iterable[int]) -> list[int]:
        """Return those of the columns that hold text."""
        return self._with_type(_TEXT_TYPES, columns)

    def covariate_layout(
        self, doubles: Sequence[int], texts: Sequence[int]
    ) -> CovariateLayout | None:
        """Return what to send for these joined columns, or None without `covariate_data`."""
        if self._joined_time is None:
            return None
        if not doubles and not texts:
            raise BadArgument(
                f"{COVARIATE_DATA} has no numeric, boolean or text column "
                "besides its keys and its time. Add the covariates to it."
            )
        return {
            "keys": list(self._shared_keys),
            "data_keys": list(self._shared_keys.values()),
            "time": self._joined_time,
            "doubles": [self._joined[column] for column in doubles],
            "texts": [self._joined[column] for column in texts],
        }

    def check_result(self, outputs: Iterable[str]) -> None:
        """Refuse a result in which the keys and these output columns would repeat a name."""
        key_names = [self.names[key] or "" for key in self.keys]
        seen = set()
        for name in [*key_names, *outputs]:
            compared_name = name.lower() if self._sql else name
            if compared_name in seen:
                raise BadArgument(
                    f"The result would have two columns named {_quote_if_needed(name)}. "
                    "Rename the one in the data."
                )
            seen.add(compared_name)

    def format_names(self, columns: Iterable[int] | None = None) -> str:
        """Return the names of these columns, or by default of all, as a user would type them."""
        if columns is None:
            names = self.names[:_MAX_NAMES_IN_A_MESSAGE]
        else:
            names = [self.names[column] for column in columns]
        return ", ".join(_quote_if_needed(name) for name in names if name is not None)

    def _add(self, column: DataColumn) -> None:
        if column.name is not None:
            self._by_exact_name[column.name].append(len(self._columns))
            self._by_plain_name[plain_name(column.name)].append(len(self._columns))
        self._columns.append(column)
        self.names.append(column.name)

    def _join_covariate_data(self) -> int:
        """Match the columns of `covariate_data` with the keys, and add the others as joined.

        Returns the position of the time in `covariate_data`.
        """
        columns = self._invocation.covariate_columns
        time = find_time(columns, self.names[self.time])
        if self._sql and columns[time].type != "TIMESTAMP":
            raise BadArgument(
                f"The time of {COVARIATE_DATA} must be a TIMESTAMP, not {columns[time].type}."
            )
        for position, column in enumerate(columns):
            if position == time or column.name is None or _NO_HEADER.fullmatch(column.name):
                continue
            matches = self._columns_named(column.name)
            shown_name = _quote_if_needed(column.name)
            if not matches:
                self._joined[len(self._columns)] = position
                self._add(column)
            elif matches[0] in self.keys:
                self._shared_keys[position] = self.keys.index(matches[0])
            elif self.is_joined(matches[0]) or matches[0] == self.time:
                raise BadArgument(
                    f"{COVARIATE_DATA} has two columns named {shown_name}. Rename one."
                )
            else:
                key_list = "the ORDER BY of data" if self._sql else "keys"
                raise BadArgument(
                    f"The data and {COVARIATE_DATA} both have the column {shown_name}, which is "
                    f"not a key. To match rows on it, add it to {key_list}. Otherwise leave it "
                    "out of one of them."
                )
        return time

    def _find_time(self) -> int:
        argument = self._invocation.arguments.get("timecol", "time")
        names = self._split_names(argument)
        name = names[0] if len(names) == 1 else str(argument)
        if not self._columns_named(name):
            index_level = self._find_time_in_index(name)
            if index_level is not None:
                return index_level
        column = self._find("timecol", name)
        column_type = self._columns[column].type
        if self._sql and column_type != "TIMESTAMP":
            raise BadArgument(
                "timecol must be a TIMESTAMP column, "
                f"and {self.format_names([column])} is {column_type}."
            )
        return column

    def _find_time_in_index(self, name: str) -> int | None:
        """Return the level of a DataFrame's index that holds the times, and name it if need be."""
        levels = [position for position, column in enumerate(self._columns) if column.in_index]
        time_levels = self._with_type({"TIMESTAMP"}, levels)
        for level in time_levels:
            if self.names[level] is None:
                self.names[level] = name
                return level
        if len(time_levels) == 1 and "timecol" not in self._invocation.arguments:
            return time_levels[0]
        return None

    def _keys_from_order_by(self) -> list[int]:
        """Return the keys of a SQL call, which are the columns of ORDER BY before the time."""
        partitions = self._resolve_references(self._invocation.partition_by)
        if partitions:
            raise BadArgument(
                "PARTITION BY would send one series at a time. "
                f"Write {self._order_by_clause(partitions)} in its place."
            )
        order = self._resolve_references(self._invocation.keys)
        if not order:
            likely_keys = self._with_type(_TEXT_TYPES, self._free_columns())
            raise BadArgument(
                "The data needs an ORDER BY after its closing parenthesis, with the columns that "
                "tell series apart and then the time, such as "
                f"data => (SELECT ...) {self._order_by_clause(likely_keys)}."
            )
        if self.time in order[:-1]:
            raise BadArgument(
                f"The time must come after the keys. Write {self._order_by_clause(order)}."
            )
        return [column for column in order if column != self.time]

    def _order_by_clause(self, columns: list[int]) -> str:
        """Return the clause to suggest for these columns, with the time last."""
        keys = [column for column in columns if column != self.time]
        return f"ORDER BY ({self.format_names([*keys, self.time])})"

    def _resolve_references(self, references: Text) -> list[int]:
        """Return the columns that ORDER BY or PARTITION BY refers to, each once."""
        columns = []
        for reference in references:
            # IoTDB passes a bare name without its quotes, and a qualified one as it was typed.
            name = reference
            if not self._columns_named(reference):
                parts = split_outside_quotes(reference, ".")
                name = unquote(parts[-1] if parts else reference)
            columns.append(self._find("ORDER BY", name))
        return list(dict.fromkeys(columns))

    def _take_typed(self, argument: str, types: set[str], types_in_words: str) -> list[int]:
        columns = self._take(argument, self._invocation.arguments.get(argument, []))
        for column in columns:
            column_type = self._columns[column].type
            if self._sql and column_type not in types:
                raise BadArgument(
                    f"{argument} must be {types_in_words} columns, "
                    f"and {self.format_names([column])} is {column_type}."
                )
        return columns

    def _take(self, argument: str, names: Text) -> list[int]:
        """Return the named columns, and mark them as having a role."""
        columns = [self._find(argument, name) for name in self._split_names(names)]
        for column in columns:
            if self.is_joined(column) and not argument.endswith("covariates"):
                raise BadArgument(
                    f"{argument} names {self.format_names([column])}, which is a column of "
                    f"{COVARIATE_DATA}. It must be a column of the data."
                )
            if column in self._taken:
                raise BadArgument(
                    f"{argument} names {self.format_names([column])}, which is already in use. "
                    "Name each column only once: as a key, the time, a target or a covariate."
                )
            self._taken.add(column)
        return columns

    def _split_names(self, text: Text) -> list[str]:
        """Split a list of names, each of which is bare or in double quotes as in SQL."""
        if not isinstance(text, str):
            return list(text)
        if not self._sql:
            # A Python caller need not quote an odd name, so the text is first tried as it stands.
            if self._columns_named(text):
                return [text]
            names = [name.strip() for name in text.split(",")]
            if all(map(self._columns_named, names)):
                return names
        return [unquote(name) for name in split_outside_quotes(text, ",")]

    def _find(self, argument: str, name: str) -> int:
        """Return the one column with this name. `argument` is for the error message."""
        matches = self._columns_named(name)
        if len(matches) > 1:
            raise BadArgument(
                f"The data has two columns named {_quote_if_needed(name)}. Rename one."
            )
        if matches:
            return matches[0]
        if name.count('"') % 2 and name.startswith('"'):
            raise BadArgument(
                f"{argument} has a double quote that is not closed: {printable(name)}"
            )
        raise BadArgument(
            f"{argument} names '{printable(name)}', which is not a column of the data. "
            f"It has {self.format_names()}."
        )

    def _columns_named(self, name: str) -> list[int]:
        """Return the exact matches, or else those that differ only in case and outer spaces."""
        return self._by_exact_name.get(name) or self._by_plain_name.get(plain_name(name), [])

    def _free_columns(self) -> list[int]:
        """Return the data's columns that have no role yet, other than index levels."""
        return [
            position
            for position, column in enumerate(self._columns)
            if self._is_free(position) and not column.in_index
        ]

    def _is_free(self, column: int) -> bool:
        return column not in self._taken and not self.is_joined(column)

    def _with_type(self, types: set[str], columns: Iterable[int]) -> list[int]:
        return [column for column in columns if self._columns[column].type in types]


def unquote(name: str) -> str:
    """Return a SQL identifier without its double quotes, if it has them."""
    return name[1:-1].replace('""', '"') if re.fullmatch('(?s)".*"', name) else name


def _quote_if_needed(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return printable(name)
    return printable('"' + name.replace('"', '""') + '"')
