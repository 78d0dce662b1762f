"""A statement together with the devices that it is for. It runs one slice at a time."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from iotdb.ainode.core.inference.fleet.expiry import Expiry
from iotdb.ainode.core.inference.fleet.model_versions import MODEL_VERSIONS
from iotdb.ainode.core.inference.fleet.request.function import OK

from .._errors import CommandError
from .._sql.query import ANY_ROW
from .._sql.session import identifier, literal
from .covariates import SliceCovariates
from .database import Database
from .destination import Destination
from .devices import DeviceKey, DeviceList, key_text, keys_in
from .failures import Cause, SqlFailure
from .report_advice import explain_timeout
from .slices import EndedSlice
from .statement import WHERE_SLICE_GOES, FleetStatement
from .target import SampleRow, TargetTable
from .totals import NO_ROWS

# A row that is this close to the end of its TTL might pass it while its statement runs.
_TTL_MARGIN_MS = 120_000
_NANOSECONDS_PER_MS = 1_000_000


class SliceResult(NamedTuple):
    """A slice that has ended, and what it cost."""

    slice: EndedSlice
    seconds: float
    input_rows: int


class FleetJob:
    """One statement for one list of devices. Making it checks the statement, and stores nothing.

    Every method that asks IoTDB raises CommandError and SqlFailure.
    """

    def __init__(
        self,
        database: Database,
        statement: FleetStatement,
        name: str,
        table: str,
        where: str | None,
    ) -> None:
        self.name = name
        self.statement = statement
        self.database = database
        self.where = where
        self._start_time = database.clock()
        self._start_s = time.monotonic()
        self.now: str = self._start_time.isoformat(timespec="milliseconds")
        """The instant that a new run would have."""
        described = database.query(f"DESC {identifier(table)}")
        self.covariates = SliceCovariates(database, statement, table)
        tally = self._first_tally()
        self.covariates.match_keys(tally, described)
        self.keys: list[str] = tally["keys"]
        self.timeout_s: float = tally["query_timeout_ms"] / 1000
        self.model_versions: dict[str, str] = tally[MODEL_VERSIONS]
        key_names = [key.lower() for key in self.keys]
        columns = _slicing_columns(described, key_names, table)
        self._key_places = [key_names.index(column) for column in columns]
        self.devices = self._list_devices(table, columns)
        self._run_for_no_device()
        destination = Destination(statement.meaning, statement.function)
        self.target = TargetTable(database, destination, tally, columns)
        self._sample_row: SampleRow | None = None

    @property
    def is_alert(self) -> bool:
        """Whether the job looks for anomalies as of the time when it runs."""
        return self.statement.function == "fleet_detect" and "{now}" in self.statement.meaning

    def clock(self) -> pd.Timestamp:
        """Return IoTDB's time, without asking it again."""
        return self._start_time + pd.Timedelta(seconds=time.monotonic() - self._start_s)

    def flush(self) -> None:
        """Make the rows of the target's database safe from a DataNode's crash."""
        self.database.execute(f"FLUSH {identifier(self.target.database_name)}")

    def run(self, devices: range, now: str, flushing: bool) -> SliceResult:
        """Run one slice, and return once its rows are safe. Any thread may call it."""
        with self.database.watching() as (node_unreachable, node_has_died):
            # A DataNode that we cannot reach may still be up, in which case a FLUSH works.
            node_is_down = flushing and node_unreachable and not self._can_flush()
            run_slice = self._slice_name(now)
            began_s = time.monotonic()
            try:
                self._insert(self.devices.condition(devices), now, run_slice)
            except SqlFailure as failure:
                if failure.cause is Cause.UNKNOWN and (node_is_down or node_has_died()):
                    raise SqlFailure(str(failure), Cause.OUTAGE) from None
                if failure.cause is Cause.TIMEOUT:
                    loading = self._loading_models(run_slice)
                    explained = explain_timeout(str(failure), loading, len(devices))
                    raise SqlFailure(explained, Cause.TIMEOUT) from None
                if failure.may_be_a_devices_fault and len(devices) == 1:
                    self._require_sound_statement()
                raise
            seconds = time.monotonic() - began_s
            try:
                tally = self._tally(run_slice)
                ended = self._outcome(devices, tally)
                if flushing:
                    self._flush_slice(node_is_down)
            except SqlFailure as failure:
                cause = Cause.OUTAGE if failure.may_be_a_devices_fault else failure.cause
                raise SqlFailure(str(failure), cause) from None
            if node_has_died():
                raise SqlFailure("A DataNode stopped, and may have lost rows of this slice.")
        return SliceResult(ended, seconds, tally["rows"])

    def device_of(self, key: Sequence[str | None]) -> range:
        """Return the device of a series, or an empty range if it is newer than the list."""
        device = self._device_key(key)
        return self.devices.between(device, device)

    def series_key(self, device: int) -> DeviceKey:
        """Return a device's key in the form of a series' key, with NULL for what it lacks."""
        values = dict(zip(self._key_places, self.devices.keys[device], strict=True))
        return tuple(values.get(place) for place in range(len(self.keys)))

    def _device_key(self, series_key: Sequence[str | None]) -> DeviceKey:
        return tuple([series_key[place] for place in self._key_places])

    def _can_flush(self) -> bool:
        with contextlib.suppress(SqlFailure):
            self.flush()
            return True
        return False

    def _flush_slice(self, node_is_down: bool) -> None:
        try:
            # IoTDB acknowledges rows that only its memory holds.
            self.flush()
        except SqlFailure:
            # The statement did without that DataNode, and the others have flushed.
            if not node_is_down:
                raise

    def _first_tally(self) -> Any:
        """Run the statement with a false condition, to learn its keys, columns and models."""
        run_slice = f"{self.name}/{uuid.uuid4().hex}"
        try:
            self._insert("false", self.now, run_slice)
            tally = self._tally(run_slice)
        except SqlFailure as failure:
            if failure.cause is Cause.TIMEOUT:
                explained = explain_timeout(str(failure), self._loading_models(run_slice), 0)
                raise CommandError(
                    f"The statement times out even for no device. {WHERE_SLICE_GOES} {explained}"
                ) from None
            if failure.cause is Cause.TOO_LARGE:
                raise CommandError(
                    f"The statement is too large even for no device. {WHERE_SLICE_GOES} {failure}"
                ) from None
            raise
        if "outputs" not in tally:
            raise CommandError("The node is older than this command. Upgrade the node first.")
        if tally["series"]:
            raise CommandError(f"The statement reads series outside its slice. {WHERE_SLICE_GOES}")
        return tally

    def _run_for_no_device(self) -> None:
        """Run the statement with a condition that names a slice's columns, but selects nothing."""
        # Every such statement has the same name, so the node keeps only one unread tally.
        self._insert(
            f"{self.devices.condition(range(1))} AND false", self.now, f"{self.name}/check"
        )

    def _require_sound_statement(self) -> None:
        """Raise SqlFailure if the statement now fails without any device, so none is to blame."""
        try:
            self._run_for_no_device()
        except SqlFailure as failure:
            causes = {Cause.VALUE: Cause.STATEMENT, Cause.FINAL: Cause.FINAL}
            raise SqlFailure(str(failure), causes.get(failure.cause, Cause.OUTAGE)) from None

    def _slice_name(self, now: str) -> str:
        """Return a unique name for a slice's tally, which also carries the target's TTL limits."""
        name = f"{self.name}/{uuid.uuid4().hex}"
        if (ttl_ms := self.target.ttl_ms) is None:
            return name
        clock_ms = self.clock().value // _NANOSECONDS_PER_MS
        oldest_ms = max(0, clock_ms - ttl_ms + min(_TTL_MARGIN_MS, ttl_ms // 2))
        # A failure's row gets the run's instant, so that a repeated slice overwrites it.
        failure_ms = max(oldest_ms, pd.Timestamp(now).value // _NANOSECONDS_PER_MS)
        return name + Expiry(oldest_ms, failure_ms).as_suffix()

    def _insert(self, condition: str, now: str, run_slice: str) -> None:
        statement = self.covariates.statement_for(condition, now)
        self.database.execute(statement.insert(condition, now, run_slice))

    def _tally(self, run_slice: str) -> Any:
        call = f"fleet_tally(data => ({ANY_ROW}) ORDER BY time, name => {literal(run_slice)})"
        return json.loads(self.database.query(f"SELECT tally FROM {call}").iat[0, 0])

    def _loading_models(self, run_slice: str) -> list[str]:
        """Return the models that a failed statement was waiting for, if the node can tell."""
        with contextlib.suppress(SqlFailure):
            return self._tally(run_slice)["loading"]
        return []

    def _outcome(self, devices: range, tally: Any) -> EndedSlice:
        """Turn the node's tally into a slice's outcome, and check that it read only its devices."""
        if tally[MODEL_VERSIONS] != self.model_versions:
            raise CommandError("A model was replaced, so the next start will begin a new run.")
        ended = EndedSlice(
            devices,
            ok_rows=tally["result_rows"] - tally["failure_rows"],
            time_range=tally["time_range"],
        )
        ended.totals.doubtful = sum(map(len, tally["doubtful"].values()))
        ended.totals.findings.merge(tally["findings"])
        ended.totals.anomalous.add(tally["anomalous"])
        places = {self.devices.keys[device]: place for place, device in enumerate(devices)}
        unreported = dict(places)
        without_rows = dict(places)
        empty_series = set(map(tuple, tally["empty"]))
        for status, listed in tally["series"].items():
            keys = list(map(tuple, listed))
            if status == OK:
                ended.totals.add(OK, keys)
            else:
                ended.fail(status, keys)
            for key in keys:
                device_key = self._device_key(key)
                if device_key not in places and self.device_of(key):
                    outside = f"{key_text(key)} was read outside its slice."
                    raise CommandError(f"{outside} {WHERE_SLICE_GOES}")
                unreported.pop(device_key, None)
                if status == OK and key not in empty_series:
                    without_rows.pop(device_key, None)
        ended.fail(NO_ROWS, [self.series_key(devices[place]) for place in unreported.values()])
        ended.without_rows = list(without_rows.values())
        if self.target.is_readable and not self.target.can_count_devices:
            self._sample_row = self._sample_row or self.target.sample_row(ended.time_range)
            ended.sample_row = self._sample_row
        return ended

    def _list_devices(self, table: str, columns: list[str]) -> DeviceList:
        condition = f" WHERE {self.where}" if self.where else ""
        pages = self.database.pages(f"SHOW DEVICES FROM {identifier(table)}{condition}")
        keys = (key for page in pages for key in keys_in(page, columns))
        devices = DeviceList(columns, keys, self.where)
        if not devices:
            which = " that match --where" if self.where else ""
            raise CommandError(f"{table} has no devices{which}.")
        return devices


def _slicing_columns(described: Any, keys: list[str], table: str) -> list[str]:
    """Return the table's tags among the series' keys, or its attributes if there is no such tag."""
    for category in "TAG", "ATTRIBUTE":
        names = described["ColumnName"][described["Category"] == category]
        if columns := [name for name in names if name in keys]:
            return columns
    raise CommandError(
        f"The fleet cannot be sliced: no tag of {table} is among the keys in the ORDER BY of data. "
        "Select the tags under their own names, and order by them."
    )
