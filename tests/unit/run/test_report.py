"""The page that `run --report` writes."""

from types import SimpleNamespace

from ainode_batching._run import report
from ainode_batching._run.totals import NO_ROWS, Totals

MARKUP = '"><b>&'
ESCAPED = "&#34;&gt;&lt;b&gt;&amp;"


def page_of(folder, totals, text="text"):
    job = SimpleNamespace(
        name=text, keys=[text], devices=range(1234), statement=SimpleNamespace(text=text)
    )
    runner = SimpleNamespace(totals=totals, now=text, done=1200, done_before=0, slices=3, repeats=0)
    report.write_report(folder / "report.html", job, runner, 12.34, text, good=False)
    return (folder / "report.html").read_text()


def test_every_text_stays_text(tmp_path, monkeypatch):
    pictures = [report._Picture(MARKUP, "AAAA"), report._Picture("", error=MARKUP)]
    monkeypatch.setattr(report, "_pictures", lambda *_: pictures)
    totals = Totals()
    totals.add(MARKUP, [[MARKUP], [MARKUP]])
    page = page_of(tmp_path, totals, MARKUP)
    assert "<b>" not in page
    assert f'<img alt="{ESCAPED}"' in page and f"No picture: {ESCAPED}" in page
    assert f"<h1>{ESCAPED}</h1>" in page and f"<pre>{ESCAPED}</pre>" in page
    assert f"<tr><td>2<td>{ESCAPED}<td>" in page and page.count("<br>") == 1


def test_the_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_pictures", lambda *_: [])
    totals = Totals()
    totals.add("ok", [["a"]], 1193)
    totals.add(NO_ROWS, [["b"]], 5)
    totals.add("Too short.", [["c"]], 2)
    page = page_of(tmp_path, totals)
    for count in "Series ok<dd>1,193<", "Failed<dd>2<", "no rows<dd>5<", "taken<dd>12.3 s<":
        assert count in page
    assert "1,200 of 1,234 devices" in page and "nothing to draw" in page
    assert "With an anomaly" not in page
