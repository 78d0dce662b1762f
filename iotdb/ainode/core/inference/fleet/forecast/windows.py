"""Cuts series on their slots into the model's inputs, and fails those that it cannot forecast."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...api import ModelFacts, Series
from ...api.ragged import Counts, Flags, spans
from ...api.request import FLOAT32_MAX
from ..quality.missing import interpolated, known_between
from ..quality.status import Report
from ..request.options import Arguments
from ..request.series import Gridded
from ..resample import categories


@dataclass(frozen=True)
class Windows:
    """Each is one input for the model. They have equally many targets."""

    members: Counts
    """Among the gridded series."""
    numbers: Counts
    """Counted through the fleet, series after series."""
    targets: Counts
    """[targets of each, windows]"""
    begins: Counts
    points: Counts
    horizons: Counts
    """From the end of the input, which may lie before the forecast's start."""

    def of(self, chosen: Counts) -> Windows:
        return Windows(*(each[..., chosen] for each in vars(self).values()))


class Cutter:
    def __init__(
        self, given: Arguments, horizon: int, facts: ModelFacts, max_horizon: int, report: Report
    ) -> None:
        self._given, self._horizon, self._report = given, horizon, report
        self._min_points, self._max_horizon = facts.min_points, max_horizon
        # A model that we know nothing about is sent gaps if asked, but may not survive them.
        self._takes_gaps = facts.accepts_gaps and facts.fills_horizon and not facts._fills_gaps
        self._jointly = facts.forecasts_jointly(horizon)

    def windows(self, gridded: Gridded, members: Counts) -> Iterator[Windows]:
        """Of the targets that are sound. The others are left out, so they harm no neighbour."""
        given = self._given
        members, nth = (
            members.repeat(given.windows),
            np.tile(np.arange(given.windows), len(members)),
        )
        series = gridded.series[members]
        numbers, starts = (
            series * given.windows + nth,
            gridded.starts[members] + nth * self._horizon,
        )
        low, high = gridded.begins[members], gridded.ends[members]
        read = np.minimum(np.maximum([starts - given.context, starts], low), high)
        known = [known_between(each[None], *read) for each in gridded.values[: given.targets]]
        begins, ends, counts = np.array(known).transpose(1, 0, 2)
        self._fail_unusable(gridded, numbers, read, counts)
        for at, targets in self._groups(~self._report.failed[:, series]):
            first, end = begins[targets, at].min(axis=0), ends[targets, at].max(axis=0)
            # Nothing lies beyond a final gap to draw a line to, so the model forecasts across it.
            stops = (
                np.where(gridded.lines[members[at]], end, starts[at]) if self._takes_gaps else end
            )
            horizons = starts[at] - stops + self._horizon
            windows = Windows(members[at], numbers[at], targets, first, stops - first, horizons)
            self._fail_out_of_reach(windows)
            yield windows

    def inputs(self, gridded: Gridded, windows: Windows) -> tuple[Series, Series | None]:
        """What the model reads, and the covariates' future."""
        given, points = self._given, windows.points
        values, future = self._past(gridded, windows), None
        together, text = len(windows.targets), slice(given.covariates - given.categories, None)
        if given.covariates:
            ahead = windows.members, windows.begins + points, windows.horizons
            future = gridded.read(slice(given.targets, None), *ahead)
            values = values.copy() if given.categories else values
            for past, later in zip(values[together:][text], future[text], strict=True):
                categories.encode(past, later, values[:together], points, windows.horizons)
            self._check_future(gridded, windows, future)
            if given.backtest:
                future[np.setdiff1d(range(given.covariates), given.known)] = np.nan
        if not self._takes_gaps:
            values = interpolated(values, points)
        elif (lines := gridded.lines[windows.members]).any():
            values = np.where(lines.repeat(points), interpolated(values, points), values)
        return values, None if given.backtest and not given.known else future

    def fail(self, number: int, targets: Counts | None, reason: str) -> None:
        series, nth = divmod(int(number), self._given.windows)
        if self._given.backtest:
            reason = f"Backtest window {nth + 1} of {self._given.backtest}: {reason}"
        self._report.fail(series, reason, None if targets is None else targets.tolist())

    def _groups(self, sound: Flags) -> Iterator[tuple[Counts, Counts]]:
        """Windows that can share a call, and their targets."""
        if len(sound) == 1 or not self._jointly:
            targets, at = np.nonzero(sound)
            yield at, targets[None]
            return
        kinds = sound[:, :1] if sound.all() else np.unique(sound, axis=1)
        for kind in kinds.T[kinds.any(axis=0)]:
            at = np.flatnonzero((kind == sound.T).all(axis=1))
            yield at, np.flatnonzero(kind)[:, None].repeat(len(at), axis=1)

    def _firsts(self, numbers: Counts, wrong: Flags) -> list[int]:
        """Of each series, the first window that is wrong."""
        if not len(indices := np.flatnonzero(wrong)):
            return []
        firsts = np.unique(numbers[indices] // self._given.windows, return_index=True)[1]
        return indices[firsts].tolist()

    def _fail_unusable(
        self, gridded: Gridded, numbers: Counts, read: Counts, counts: Counts
    ) -> None:
        given = self._given
        for target, own in enumerate(counts):
            for index in self._firsts(numbers, own < 2):
                reason = (
                    f"The series has {'only one' if own[index] else 'no'} value in the "
                    f"{given.context} steps before the forecast, which needs at least two."
                )
                self.fail(numbers[index], np.array([target]), reason)
        # With one column, the engine's own message will do.
        for column, values in enumerate(gridded.values if given.columns > 1 else ()):
            wild = np.flatnonzero(np.abs(values) > FLOAT32_MAX)
            low, high = wild.searchsorted(read)
            for index in self._firsts(numbers, high > low):
                reason = f"holds {values[wild[low[index]]]:g}; values must lie within ±3.4e38."
                if column < given.targets:
                    self.fail(numbers[index], np.array([column]), f"Input {reason}")
                else:
                    self.fail(numbers[index], None, f"The covariate {given.name(column)} {reason}")

    def _fail_out_of_reach(self, windows: Windows) -> None:
        short, far = windows.points < self._min_points, windows.horizons > self._max_horizon
        for index in np.flatnonzero(short | far).tolist():
            reason = (
                f"The series is too short: it has {windows.points[index]} steps, "
                f"and the model needs {self._min_points}."
                if short[index]
                else f"The series stopped {windows.horizons[index] - self._horizon} steps before "
                f"the forecast, and the model reaches only {self._max_horizon} steps ahead."
            )
            self.fail(windows.numbers[index], windows.targets[:, index], reason)

    def _past(self, gridded: Gridded, windows: Windows) -> Series:
        values, begins, points = gridded.values, windows.begins, windows.points
        stops = begins + points
        beyond = np.maximum(stops - gridded.ends[windows.members], 0)
        if len(windows.targets) < self._given.targets:
            positions = spans(begins, points).clip(max=values.shape[1] - 1)
            covariates = values[self._given.targets :].take(positions, axis=1)
            values = np.vstack([values[windows.targets.repeat(points, 1), positions], covariates])
        elif (begins[1:] == stops[:-1]).all() and not beyond.any():
            values = values[:, begins[0] : stops[-1]]
        else:
            values = values.take(spans(begins, points), axis=1, mode="clip")
        if beyond.any():
            values[:, spans(np.cumsum(points) - beyond, beyond)] = np.nan
        return values

    def _check_future(self, gridded: Gridded, windows: Windows, future: Series) -> None:
        given, horizon = self._given, self._horizon
        each = np.full_like(windows.horizons, horizon)
        missing = np.isnan(future[:, spans(np.cumsum(windows.horizons) - horizon, each)])
        if given.backtest and given.known:
            # A step with nothing to score needs no covariate.
            starts = windows.begins + windows.points + windows.horizons - horizon
            actuals = gridded.read(slice(given.targets), windows.members, starts, each)
            missing &= ~np.isnan(actuals).all(axis=0)
        for covariate, lacks in enumerate(missing.reshape(len(future), -1, horizon).sum(axis=2)):
            name = given.name(given.targets + covariate)
            if covariate in given.known:
                for index in self._firsts(windows.numbers, lacks > 0):
                    self.fail(windows.numbers[index], None, _lacking(name, lacks, horizon)(index))
            elif not given.backtest:
                partly = (lacks > 0) & (lacks < horizon)
                series = windows.numbers[partly]
                self._report.note(series, _lacking(name, lacks[partly], horizon))


def _lacking(name: str, steps: Counts, horizon: int) -> Callable[[int], str]:
    return lambda n: f"The covariate {name} lacks {steps[n]} of the {horizon} steps to forecast."
