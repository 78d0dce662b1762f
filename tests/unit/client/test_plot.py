import io
import sys

import numpy as np
import pandas as pd
import polars
import pytest

from ainode_batching.client import FleetError, plot

TIMES = pd.date_range("2026-03-01", periods=300, freq="h", tz="Europe/Berlin")
KEYS = ["$\\bad{$", None, "c"]
HISTORY = pd.concat(
    pd.DataFrame({"meter": key, "time": TIMES[:276], "kw": np.arange(276.0) + 1000 * n})
    for n, key in enumerate(KEYS)
)
BANDS = {"kw": 5.0, "kw_p10": 4.0, "kw_p2_5": 1.0, "kw_p90": 6.0, "kw_p97_5": 9.0, "status": "ok"}
RESULT = pd.concat(
    [pd.DataFrame({"meter": "failed", "time": TIMES[:1], "status": "It is too short."})]
    + [pd.DataFrame({"meter": key, "time": TIMES[276:], **BANDS}) for key in KEYS]
)


def drawn(figure):
    return [[line.get_xydata().tolist() for line in panel.lines] for panel in figure.axes]


def test_each_series_has_its_own_readings_forecast_and_bands():
    figure = plot(RESULT, HISTORY, most=2)
    assert [panel.get_title("left") for panel in figure.axes] == [KEYS[0], "NULL"]
    for number, panel in enumerate(figure.axes):
        readings, forecast = panel.lines
        assert list(readings.get_ydata() - 1000 * number) == [*range(183, 276)]
        assert list(forecast.get_ydata()) == [5] * 24
        assert pd.Timestamp(forecast.get_xdata()[0]).hour == TIMES[276].hour
        bands = {
            band.get_label(): {*band.get_paths()[0].vertices[:, 1]} for band in panel.collections
        }
        assert bands == {"p2.5 to p97.5": {1, 9}, "p10 to p90": {4, 6}}
    figure.savefig(io.BytesIO(), format="png")


@pytest.mark.parametrize(
    "change",
    [
        polars.from_pandas,
        lambda frame: frame.set_index(["meter", "time"]),
        lambda frame: frame.sort_values("time", ascending=False, kind="stable"),
        lambda frame: pd.read_csv(io.StringIO(frame.to_csv(index=False))),
    ],
)
def test_other_shapes_of_the_same_data(change):
    assert drawn(plot(change(RESULT), change(HISTORY))) == drawn(plot(RESULT, HISTORY))


def test_a_stored_table_has_its_keys_after_the_time():
    stored = RESULT[["time", "meter", "status", "kw"]]
    with pytest.raises(FleetError, match="Name its keys"):
        plot(stored)
    assert len(plot(stored, keys="meter").axes) == 3


def test_what_cannot_be_drawn_is_named(monkeypatch):
    with pytest.raises(FleetError, match="no values"):
        plot(RESULT[:1])
    with pytest.raises(FleetError, match="no column 'kw'"):
        plot(RESULT, HISTORY.drop(columns="kw"))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(FleetError, match="pip install matplotlib"):
        plot(RESULT)
