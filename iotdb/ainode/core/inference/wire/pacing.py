"""How fast a pipe feeds a fleet to the node. The node sends these values with each layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class Pacing:
    """A pipe starts from these defaults, since it may have to wait before it has a layout.

    `install-sql` writes the Java class of the same name from this one.
    """

    in_flight: int = 3
    """How many chunks are open at once, so that the node always has the next."""
    most_in_flight: int = 8
    """A fast device needs more, to have a step running and one sent ahead while the rest travel."""
    first_calls: int = 16
    """The first chunk's size in calls of the model, whose speed is not known yet."""
    first_calls_in_sql: int = 4
    """Fewer, because what a statement has sent runs even if the statement is killed."""
    first_calls_in_run: int = 32
    """More, because a run has measured the model, and gives a slow one small slices."""
    chunk_s: float = 1.0
    """How much of the node's time a chunk should take."""
    enough_series: int = 32
    """A busy node would otherwise be sent too few series to batch, and become slower still."""
    longest_chunk_s: float = 3.0
    """How long a chunk may take in order to hold `enough_series`."""
    chunk_values: int = 262_144
    """A cap for any model, so that the node holds no more for a large fleet than a small one.

    With half as many, each chunk's fixed costs add a tenth to the node's time for a series.
    """
    growth: int = 4
    """Bounded, because a chunk may have been quick only since its series failed."""
    first_pause_ms: int = 100
    """The pause after an overload. It doubles with each further one."""
    longest_pause_ms: int = 1_600
    overload_patience_s: int = 600
    """How long the Python call waits out overloads. A statement waits until its own timeout."""
    restart_pause_ms: int = 500
    restart_patience_s: int = 120
    restart_patience_in_sql_s: int = 30
    """Inside IoTDB's default query timeout, so that the user gets our message."""
    most_timeouts_in_a_row: int = 20
    """More than it takes to find a few slow series among their neighbours."""

    @classmethod
    def from_layout(cls, layout: Mapping[str, Any]) -> Self:
        """Ignores values that it does not know, as a pipe does with the rest of the layout."""
        sent = layout.get("pacing", {})
        return cls(**{field.name: sent[field.name] for field in fields(cls) if field.name in sent})
