"""What `ainode-batching run` advises when its slices time out."""

from support.nodes import eventually, frozen_pools, pools_of
from support.runs import ended


def test_a_model_that_is_loading_is_named_and_fewer_series_are_not_advised(job, node):
    node.load("timer_xl")
    job.sql.execute("UNLOAD MODEL timer_xl FROM DEVICES 'cpu'")
    eventually(lambda: not pools_of(node))
    try:
        process = job.start("--patience", "14", "--where", "meter = 'm1'")
        eventually(lambda: pools_of(node))
        with frozen_pools(node):
            run = ended(process)
    finally:
        node.load("timer_xl")
    assert run.status == 3 and "fewer series" not in run.output
    assert "The node was still loading timer_xl" in run.output.splitlines()[-1]
