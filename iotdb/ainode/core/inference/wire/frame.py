"""Encodes and decodes the fleet frame, which carries both a fleet's rows and their results.

docs/fleet-format.md is the specification.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..api import InvalidRequest, Series
from ..api.errors import DamagedFrame, ReleaseMismatch
from ..api.ragged import Counts

MAGIC = b"\xffFLT"
VERSION = 2
NULL = -(2**63)
"""Stands for NULL in a column of integers. It is also what pandas stores for NaT."""
MAX_HEAD_BYTES = 1024**2
MAX_TEXT_COLUMNS = 4_096

# The magic and the version, then the numbers of series, rows, integer columns, double columns,
# text columns and bytes in the head.
_HEADER = struct.Struct("<4s7I")
_MAGIC_AND_VERSION = struct.Struct("<4sI")


@dataclass(frozen=True)
class Texts:
    """A run-length encoded column of text. Its values stay bytes until they are read."""

    counts: Counts
    """The number of rows in each run."""
    sizes: Counts
    """The number of bytes of each run's value in `data`, or -1 for NULL."""
    data: bytes | memoryview

    @classmethod
    def from_runs(cls, values: Iterable[str | None], counts: ArrayLike) -> Texts:
        """Build a column from each run's value and number of rows."""
        encoded = [None if text is None else text.encode(errors="replace") for text in values]
        sizes = np.array([-1 if text is None else len(text) for text in encoded], np.int64)
        return cls(np.asarray(counts, np.int64), sizes, b"".join(filter(None, encoded)))

    def values(self) -> list[str | None]:
        """Return the value of each run."""
        ends = np.cumsum(self.sizes.clip(0)).tolist()
        return [
            None if size < 0 else str(self.data[end - size : end], "utf-8", "replace")
            for size, end in zip(self.sizes.tolist(), ends, strict=True)
        ]


@dataclass(frozen=True)
class Attachments:
    """Frames that follow a request's head. Each holds rows that some of its series share."""

    numbers: Counts
    """For each series of the request, the number of its frame, or -1 if it has none."""
    blocks: Sequence[bytes | memoryview]
    """The frames, which stay bytes until they are read."""

    def frame(self, number: int) -> Frame:
        """Decode one attached frame. Raises InvalidRequest if it is damaged."""
        return decode(self.blocks[number])


@dataclass(frozen=True)
class Frame:
    """Series side by side: series `n` has the rows from `offsets[n]` up to `offsets[n + 1]`."""

    offsets: Counts
    integers: Counts
    """[columns, rows]: times, whole numbers and booleans."""
    doubles: Series
    """[columns, rows], with NaN for NULL."""
    texts: Sequence[Texts] = ()
    head: Any = field(default_factory=dict)
    """JSON: what a request asks for, or the layout in the reply to one with no series."""
    attachments: Attachments | None = None
    """The rows of `covariate_data` that these series need."""

    @property
    def series(self) -> int:
        """The number of series."""
        return len(self.offsets) - 1

    @property
    def widths(self) -> tuple[int, int, int]:
        """The numbers of integer, double and text columns."""
        return len(self.integers), len(self.doubles), len(self.texts)


def empty_frame(head: Any, integers: int = 0, doubles: int = 0, texts: int = 0) -> Frame:
    """Return a frame with no series, and with this many columns of each type."""
    return Frame(
        offsets=np.zeros(1, np.int64),
        integers=np.zeros((integers, 0), np.int64),
        doubles=np.zeros((doubles, 0)),
        texts=[Texts.from_runs([], [])] * texts,
        head=head,
    )


def is_fleet(block: bytes) -> bool:
    """Return whether an RPC's block is a fleet frame rather than a TsBlock."""
    return block.startswith(MAGIC)


def encode(frame: Frame) -> bytes:
    """Return a frame as bytes."""
    head = json.dumps(frame.head, separators=(",", ":")).encode()
    parts = [
        _HEADER.pack(MAGIC, VERSION, frame.series, frame.offsets[-1], *frame.widths, len(head)),
        _to_bytes(frame.integers, "<i8"),
        _to_bytes(frame.doubles, "<f8"),
        _to_bytes(frame.offsets, "<i4"),
    ]
    for texts in frame.texts:
        runs = np.concatenate([[len(texts.counts)], texts.counts, texts.sizes])
        parts += [_to_bytes(runs, "<i4"), texts.data]
    parts.append(head)
    if attachments := frame.attachments:
        sizes = [len(block) for block in attachments.blocks]
        index = np.concatenate([attachments.numbers, [len(sizes)], sizes])
        parts.append(_to_bytes(index, "<i4"))
        parts += attachments.blocks
    return b"".join(parts)


def decode(block: bytes | memoryview) -> Frame:
    """Return the frame in a block, with read-only views as its columns. Raises InvalidRequest."""
    _check_version(block)
    reader = _FrameReader(block)
    _, _, series, rows, integer_count, double_count, text_count, head_bytes = reader.fields(_HEADER)
    if head_bytes > MAX_HEAD_BYTES or text_count > MAX_TEXT_COLUMNS:
        raise InvalidRequest(
            f"The fleet call has too many columns: their description takes {head_bytes:,} bytes, "
            f"and {text_count:,} of them are text. The limits are {MAX_HEAD_BYTES:,} and "
            f"{MAX_TEXT_COLUMNS:,}. Select fewer columns."
        )
    integers = reader.columns("<i8", integer_count, rows)
    doubles = reader.columns("<f8", double_count, rows)
    offsets = reader.offsets(series, rows)
    texts = [reader.texts(rows) for _ in range(text_count)]
    try:
        head = json.loads(reader.text(head_bytes))
    except (ValueError, RecursionError):
        raise damaged("its head is not JSON") from None
    has_attachments = series and isinstance(head, dict) and head.get("covariate_columns")
    attachments = reader.attachments(series) if has_attachments else None
    reader.check_end()
    return Frame(offsets, integers, doubles, texts, head, attachments)


def _check_version(block: bytes | memoryview) -> None:
    magic, version = _FrameReader(block).fields(_MAGIC_AND_VERSION)
    if magic != MAGIC:
        raise damaged("it does not begin with the magic bytes")
    if version < VERSION:
        raise ReleaseMismatch(
            f"This fleet call comes from an older ainode-batching: its frame has version "
            f"{version}, and the node needs {VERSION}. For SQL, run `ainode-batching install-sql` "
            "from the node's release. For Python, upgrade the ainode-batching package."
        )
    if version > VERSION:
        raise ReleaseMismatch(
            f"The fleet frame has version {version}, but this side reads up to version {VERSION}. "
            "Use one release of ainode-batching on both sides, and run "
            "`ainode-batching install-sql` again."
        )


def _to_bytes(values: ArrayLike, dtype: str) -> bytes | memoryview:
    return np.ascontiguousarray(values, dtype).ravel().data


def damaged(problem: str) -> DamagedFrame:
    """Return the error for a frame that breaks the format. `problem` says in what way."""
    return DamagedFrame(f"The fleet frame is damaged: {problem}.")


class _FrameReader:
    """Reads a frame from its start. Each method takes the next bytes, or raises InvalidRequest."""

    def __init__(self, block: bytes | memoryview) -> None:
        self._rest = memoryview(block)

    def fields(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self._take(layout.size))

    def columns(self, dtype: str, count: int, rows: int) -> NDArray[Any]:
        size = count * rows * np.dtype(dtype).itemsize
        return np.frombuffer(self._take(size), dtype).reshape(count, rows)

    def offsets(self, series: int, rows: int) -> Counts:
        (offsets,) = self.columns("<i4", 1, series + 1).astype(np.int64)
        if offsets[0] != 0 or offsets[-1] != rows or (offsets[1:] < offsets[:-1]).any():
            raise damaged("its offsets do not rise from 0 to the number of rows")
        return offsets

    def texts(self, rows: int) -> Texts:
        counts, sizes = self.columns("<i4", 2, self._read_count())
        if (counts < 1).any() or counts.sum() != rows:
            raise damaged("the runs of a text column do not add up to the number of rows")
        return Texts(counts, sizes, self._take(int(sizes.clip(0).sum())))

    def text(self, size: int) -> str:
        return str(self._take(size), "utf-8", "replace")

    def attachments(self, series: int) -> Attachments:
        (numbers,) = self.columns("<i4", 1, series)
        count = self._read_count()
        if count > series or numbers.min() < -1 or numbers.max() >= count:
            raise damaged("its attachments are not those of its series")
        (sizes,) = self.columns("<u4", 1, count).tolist()
        return Attachments(numbers, [self._take(size) for size in sizes])

    def check_end(self) -> None:
        if self._rest:
            raise damaged(f"{len(self._rest):,} bytes follow its end")

    def _read_count(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def _take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise damaged("it ends too early")
        taken = self._rest[:size]
        self._rest = self._rest[size:]
        return taken
