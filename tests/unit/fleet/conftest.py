import pytest

from support import simple_node as support


@pytest.fixture(scope="module")
def simple_node():
    with support.simple_node() as node:
        yield node
