"""Imports point one way."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = "iotdb.ainode.core.inference"
FOLDER = ROOT.joinpath(*PACKAGE.split("."))
MAY_USE = {
    "api": set(),
    **{name: {"api"} for name in ("nn", "scheduler", "telemetry", "tuning")},
}


def imports(file):
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imports_of(layer):
    return {name for file in (FOLDER / layer).rglob("*.py") for name in imports(file)}


@pytest.mark.parametrize("layer", MAY_USE)
def test_a_layer_uses_only_those_below_it(layer):
    ours = {
        name for name in imports_of(layer) if name.startswith(("iotdb.ainode", "ainode_batching"))
    }
    assert {name.removeprefix(f"{PACKAGE}.").partition(".")[0] for name in ours} <= {
        layer,
        *MAY_USE[layer],
    }


def test_the_scheduler_is_pure_policy():
    used = {name.partition(".")[0] for name in imports_of("scheduler")}
    assert used.isdisjoint({"torch", "threading", "socket", "time", "asyncio"})


def test_the_fleet_logic_is_arrays_only():
    used = {name.partition(".")[0] for name in imports_of("fleet")}
    assert used.isdisjoint({"torch", "pandas", "threading", "socket", "asyncio"})


def test_only_the_plugin_reaches_into_stock_ainode():
    reaching = {
        file.parent.name for file in FOLDER.rglob("*.py") if "stock.module(" in file.read_text()
    }
    assert reaching == {"plugin"}


def test_the_node_itself_imports_neither_torch_nor_pandas_nor_ray():
    code = f"import sys, ainode_batching.cli, {PACKAGE}.hosts.standalone\n"
    code += f"from {PACKAGE}.families.registry import families\nfamilies()\n"
    code += "sys.exit(bool({'torch', 'pandas', 'ray'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_only_the_relay_imports_ray():
    files = [*FOLDER.rglob("*.py"), *(ROOT / "ainode_batching").rglob("*.py")]
    names = {file: {name.split(".")[0] for name in imports(file)} for file in files}
    assert {file.parent.name for file in files if "ray" in names[file]} == {"_ray"}
    users = (f for f in files if any(n.startswith("ainode_batching._ray") for n in imports(f)))
    assert {file.parent.name for file in users} == {"_ray"}


def test_no_module_imports_itself_through_others():
    modules = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): file
        for file in FOLDER.rglob("*.py")
    }
    graph = {
        name: {each for full in imports(file) for each in (full, full.rpartition(".")[0])}
        & modules.keys()
        for name, file in modules.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(f"{PACKAGE}.engine.ticket") < order.index(f"{PACKAGE}.engine.pool")
