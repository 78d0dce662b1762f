"""The report's page, its summary of findings, and the query behind its pictures."""

import json
import math
import os
from types import SimpleNamespace

import pytest

from ainode_batching._run import report_page
from ainode_batching._run.report_pictures import Picture
from ainode_batching._run.report_summary import summary_lines
from ainode_batching._run.report_values import Outcome, score_rows
from ainode_batching._run.statement import FleetStatement
from ainode_batching._run.totals import NO_ROWS, Totals
from iotdb.ainode.core.inference.fleet.findings import Alarm, Findings, Score, SeriesFindings

MARKUP = '"><b>&\x1b[2J'
SECTIONS = ("alarms", "failures", "doubts", "hard", "usual")


def totals_with(by_key, doubts=None):
    """Each series is a slice of its own, and travels as JSON."""
    totals = Totals()
    for key, series in by_key.items():
        summary = Findings.from_series({key: series}, doubts or {})
        totals.findings.merge(json.loads(json.dumps(summary.as_json())))
    totals.doubtful = len(totals.findings.doubts)
    return totals


@pytest.fixture
def write_page(monkeypatch):
    def write_page(file, totals, text="text", pictures=()):
        monkeypatch.setattr(
            report_page, "draw_pictures", lambda *_: dict.fromkeys(SECTIONS, pictures)
        )
        statement = SimpleNamespace(text=text, function="fleet_detect")
        job = SimpleNamespace(name=text, keys=[text], devices=range(1234), statement=statement)
        runner = SimpleNamespace(
            totals=totals, now=text, done=1200, done_before=0, slices=3, failed_statements=0
        )
        report_page.write_report(file, job, runner, Outcome(1, text, 12.34))

    return write_page


def test_every_text_stays_text(write_page, tmp_path):
    series = SeriesFindings([Alarm(0, 2.0, MARKUP)], [Score(MARKUP, MARKUP, 1, 1, 1, 1, True)])
    totals = totals_with({(MARKUP,): series}, {(MARKUP,): MARKUP})
    totals.add(MARKUP, [[MARKUP]])
    pictures = [Picture(MARKUP, MARKUP, "AAAA", "AAAA"), Picture(MARKUP, "", error=MARKUP)]
    write_page(tmp_path / "r.html", totals, MARKUP, pictures)
    page = (tmp_path / "r.html").read_text()
    assert "<b>" not in page and page.count("&lt;b&gt;&amp;") > 40
    lines = list(summary_lines(totals))
    assert len(lines) == 4 and all(line.isprintable() and "<b>" in line for line in lines)


def test_the_counts(write_page, tmp_path):
    totals = Totals()
    totals.add("ok", [["a"]], 1193)
    totals.add(NO_ROWS, [["b"]], 5)
    totals.add("Too short.", [["c"]], 2)
    write_page(tmp_path / "r.html", totals)
    page = (tmp_path / "r.html").read_text()
    for count in "Series ok<dd>1,193<", "Failed<dd>2<", "no rows<dd>5<", "taken<dd>12.3 s<":
        assert count in page
    assert "1,200 of 1,234 devices" in page and "and 4 more" in page and "has them all" in page


def test_a_report_behind_a_link_or_a_pipe_does_not_replace_them(write_page, tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_page(tmp_path / "link", Totals())
    assert (tmp_path / "link").is_symlink() and "</html>" in (tmp_path / "target").read_text()
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_page(tmp_path / "pipe", Totals())
        assert "</html>" in pipe.read()


def test_the_latest_alarms_are_named_and_all_are_counted():
    times = [number * 7 % 200 for number in range(200)]
    totals = totals_with({(str(time),): SeriesFindings([Alarm(time, 1.0, "")]) for time in times})
    assert [alarm.key for alarm in totals.findings.alarms] == [[str(199 - n)] for n in range(50)]
    assert "5 of 200 alarms" in list(summary_lines(totals))[-1]


def test_a_null_score_is_left_out_of_its_mean():
    scores = [
        Score("m", "kw", 1.0, 0.5, math.nan, 1, True),
        Score("m", "kw", 3.0, math.nan, math.nan, 2, False),
        Score("m", "kw", math.nan, math.nan, math.nan, -1, False),
    ]
    totals = totals_with({(str(score),): SeriesFindings(scores=[score]) for score in scores})
    (row,) = score_rows(totals.findings)
    assert row[:-1] == ("kw", "m", 2, 1, 1, 2.0, 0.5) and math.isnan(row.coverage)


@pytest.mark.parametrize(
    ("data", "query"),
    [
        (
            '(SELECT * FROM w ORDER BY a) ORDER BY (a, "T" ASC)',
            '(SELECT * FROM w ORDER BY a) ORDER BY "T"',
        ),
        ("w ORDER BY time", "w ORDER BY time"),
        ("TABLE(w) ORDER BY (a, time)", "w ORDER BY time"),
    ],
)
def test_the_query_for_a_series_readings(data, query):
    named = "WITH w AS (SELECT * FROM r WHERE {slice})"
    call = f"fleet_forecast(model_id => 'm', data => {data}, targets => 'kw')"
    statement = FleetStatement(f"INSERT INTO t {named} SELECT * FROM {call}")
    expected = f"{named.format(slice='(true)')} SELECT * FROM {query} DESC LIMIT 9"
    assert statement.select_data("true", "now", 9).split() == expected.split()
