"""The rules of docs/architecture.md that a test can hold."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from iotdb.ainode.core.inference.families.registry import builtin_families

ROOT = Path(__file__).parents[2]
PACKAGE = "iotdb.ainode.core.inference"
FOLDER = ROOT.joinpath(*PACKAGE.split("."))
COMMANDS = ROOT / "ainode_batching"
SOURCES = sorted([*FOLDER.rglob("*.py"), *COMMANDS.rglob("*.py")])

MAY_USE = {
    "api": "",
    "nn": "api",
    "scheduler": "api",
    "telemetry": "api",
    "tuning": "api",
    "wire": "api",
    "fleet": "api wire",
    "batching": "api nn",
    "families": "api nn batching",
    "store": "api wire batching families",
    "worker": "api nn batching families store",
    "engine": "api scheduler tuning batching families store worker",
    "remote": "api tuning store worker engine",
    "node": "api scheduler telemetry tuning wire fleet batching families store worker engine "
    "remote",
    "hosts": "api tuning batching families store node",
}
ENGINE_FOLDERS = ["tickets", "queue", "pools", "devices", "deployments"]
FLEET_PARTS = [
    "limits",
    "timegrid",
    "request",
    "quality",
    "resample",
    "forecast",
    "expiry",
    "model_versions",
    "findings",
    "tallies",
    "functions",
    "results",
    "dispatch",
]
# A method of a list, dict, set or deque that changes it.
MUTATORS = re.compile(r"append\w*|extend|insert|pop\w*|remove|discard|clear|update|setdefault|add")


def imports(*files):
    for file in files:
        package = ".".join(file.relative_to(ROOT).parent.parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def used_by(part, within=""):
    """The first part of each name that it imports, after that prefix."""
    names = imports(*(FOLDER / part).rglob("*.py"), *FOLDER.glob(f"{part}.py"))
    return {n.removeprefix(within).partition(".")[0] for n in names if n.startswith(within)}


def test_every_package_has_a_layer():
    assert {file.relative_to(FOLDER).parts[0] for file in FOLDER.rglob("*.py")} == set(MAY_USE)


@pytest.mark.parametrize("layer", MAY_USE)
def test_a_layer_uses_only_those_below_it(layer):
    allowed, names = MAY_USE[layer].split(), list(MAY_USE)
    assert set(allowed) <= set(names[: names.index(layer)])
    assert used_by(layer, f"{PACKAGE}.") <= {layer, *allowed}
    assert "ainode_batching" not in used_by(layer)


@pytest.mark.parametrize("folder", ENGINE_FOLDERS)
def test_a_folder_of_the_engine_uses_only_those_before_it(folder):
    later = ENGINE_FOLDERS[ENGINE_FOLDERS.index(folder) + 1 :]
    used = used_by(f"engine/{folder}", f"{PACKAGE}.engine.")
    assert used and used.isdisjoint({*later, "engine"})


def test_every_part_of_the_fleet_has_a_place():
    files = (FOLDER / "fleet").rglob("*.py")
    parts = {file.relative_to(FOLDER / "fleet").parts[0].removesuffix(".py") for file in files}
    assert parts == {"__init__", *FLEET_PARTS}


@pytest.mark.parametrize("part", FLEET_PARTS)
def test_a_part_of_the_fleet_uses_only_those_before_it(part):
    used = used_by(f"fleet/{part}", f"{PACKAGE}.fleet.")
    assert used <= set(FLEET_PARTS[: FLEET_PARTS.index(part) + 1])
    assert used or part in ("limits", "expiry", "model_versions", "findings")


def test_no_module_imports_itself_through_others():
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in SOURCES}
    graph = {
        name: {module for full in imports(file) for module in (full, full.rpartition(".")[0])}
        & modules.keys()
        for name, file in modules.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(f"{PACKAGE}.api.call") < order.index(f"{PACKAGE}.engine.engine")


def test_the_scheduler_is_pure_policy():
    assert used_by("scheduler").isdisjoint({"torch", "threading", "socket", "time", "asyncio"})


def test_the_fleet_logic_is_arrays_only():
    assert used_by("fleet").isdisjoint({"torch", "pandas", "threading", "socket", "asyncio"})


def test_only_the_plugin_reaches_into_stock_ainode():
    reaching = {file.parent.name for file in SOURCES if "stock.module(" in file.read_text()}
    assert reaching == {"plugin"}


def test_the_node_itself_imports_neither_torch_nor_pandas_nor_ray_nor_the_harness():
    code = f"import sys, ainode_batching.cli, ainode_batching._start, {PACKAGE}.hosts.choice\n"
    code += f"from {PACKAGE}.families.registry import families\nfamilies()\n"
    code += "print(*{'torch', 'pandas', 'ray', 'ainode_batching._harness'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b""


def test_the_scheduler_the_batcher_the_probe_and_the_metrics_load_no_model_code():
    code = f"""
import sys, ainode_batching
from {PACKAGE}.batching import Batcher, Download, ExactBatcher, Model, ModelFamily, PaddedBatcher
from {PACKAGE}.scheduler import Scheduler
from {PACKAGE}.telemetry import metrics
from {PACKAGE}.tuning.probe import probe
print(*sys.modules)
from {PACKAGE}.batching import PackedBatcher
assert issubclass(PackedBatcher, Batcher)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert f"{PACKAGE}.batching.base" in loaded
    assert {"torch", f"{PACKAGE}.nn", f"{PACKAGE}.families"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("module", "folder"),
    [("ray", "_ray"), ("ainode_batching._ray", "_ray"), ("ainode_batching._harness", "_harness")],
)
def test_only_one_folder_imports(module, folder):
    users = [f for f in SOURCES if any(f"{n}.".startswith(f"{module}.") for n in imports(f))]
    assert users and all(file.is_relative_to(COMMANDS / folder) for file in users)


def foreign_writes(source):
    """Lines that assign to a field of another object, or change a container that is one."""

    def is_foreign(node):
        while isinstance(node, ast.Subscript):
            node = node.value
        return isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written = is_foreign(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            written = MUTATORS.fullmatch(node.func.attr) and is_foreign(node.func.value)
        else:
            written = isinstance(node, ast.Name) and node.id in ("setattr", "delattr")
        if written:
            yield ast.unparse(node)


def test_no_object_of_the_engine_writes_anothers_fields():
    files = list((FOLDER / "engine").rglob("*.py"))
    assert files and [line for file in files for line in foreign_writes(file.read_text())] == []


@pytest.mark.parametrize(
    "line",
    [
        "pool.owed = None",
        "x, self.queue.deaths = 1, 2",
        "pool.used_s += 1",
        "device.loaded[key] = queue",
        "del ticket.parts[n]",
        "self.queue.checked_on.add(device)",
        "setattr(pool, name, 1)",
    ],
)
def test_a_foreign_write_is_noticed(line):
    assert len(list(foreign_writes(f"self.own[1] = self.a = 2; self.own.add(3); {line}"))) == 1


def names_by_folder():
    """Each family's names, as code and prose spell them."""
    names = {}
    for family in builtin_families().values():
        facts = family.facts if isinstance(family.facts, type) else type(family.facts)
        folder = facts.__module__.removeprefix(f"{PACKAGE}.families.").partition(".")[0]
        names.setdefault(folder, set()).add(family.name)
    names["classic"] = names["classic"] - {"stray"} | {"sktime"}
    # These two are English words too.
    names["moment"] = {"MOMENT", '"moment"'}
    return names


def spellings(name):
    if not name.isidentifier() or name.isupper():
        return re.escape(name)
    words = re.findall("[a-z]+|[0-9]+", name)
    # With a space, "Chronos Bolt" and "chronos 2" are names, but "moving average" is plain English.
    separator = "(?:[-_]?| (?-i:(?=[A-Z0-9])))"
    return f"(?i:(?<![a-z]){separator.join(words)})"


@pytest.mark.parametrize(("folder", "names"), names_by_folder().items())
def test_a_models_name_stays_in_its_folder(folder, names):
    pattern = re.compile("|".join(map(spellings, names)))
    home = FOLDER / "families" / folder
    mentions = [
        (file, number, line)
        for file in [*SOURCES, *COMMANDS.rglob("*.java")]
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if pattern.search(line)
    ]
    outside = [
        f"{file}:{number}: {line.strip()}"
        for file, number, line in mentions
        if not file.is_relative_to(home)
    ]
    advice = f"Move these into families/{folder}, reword them, or choose another name:"
    assert mentions
    assert not outside, "\n".join([advice, *outside])


def test_no_class_name_means_two_things():
    names = Counter(
        node.name
        for file in SOURCES
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert names and [name for name, count in names.items() if count > 1] == []
