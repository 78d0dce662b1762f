import re

from ainode_batching._harness.local.node import LocalNode
from support.golden import assert_within_bound, cases
from support.nodes import ROOT, answer_to, at_once


def test_the_manuals_scheduler_and_batcher_serve_right_answers(weights, tmp_path):
    manual = (ROOT / "docs" / "user-guide" / "extending.md").read_text()
    (tmp_path / "my_batching.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    )
    keys = dict(re.findall(r"^(ain_\w+)=(.*)$", manual, re.MULTILINE))
    crowd = [(model, case) for model in ("timer_xl", "chronos2") for case in cases(model)[:9]]
    with LocalNode(tmp_path, weights, keys, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"}) as node:
        answers = at_once(
            lambda pair: answer_to(node, pair[0], pair[1].series, pair[1].horizon), crowd
        )
    for (_, case), answer in zip(crowd, answers, strict=True):
        assert_within_bound(case.series, answer, case.expected)
    assert "scheduler=my_batching:ShortestFirst" in node.log() and "ERROR" not in node.log()
    assert "timer_xl on cpu, strategy my_batching:SameShapeAnyHorizon" in node.log()
    assert "chronos2 on cpu, strategy packed" in node.log()
