"""The `ainode-batching` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.api.address import parse_address
from iotdb.ainode.core.inference.api.errors import printable
from iotdb.ainode.core.inference.api.options import whole_number
from iotdb.ainode.core.inference.node.cluster.identity import version
from iotdb.ainode.core.inference.node.errors import StartError
from iotdb.ainode.core.inference.tuning.file import SettingsError
from iotdb.ainode.core.inference.tuning.values import byte_size

from ._errors import CommandError
from ._exit_status import CANNOT_START, INTERRUPTED, UNFINISHED

_DATA_NODE_PORT = 6667


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit.

    The status is 0 on success, 1 on a failed check, 2 if the command cannot run as set up, and
    3 if it did not finish.
    """
    complaint = ""
    try:
        status = _run_command(sys.argv[1:] if argv is None else argv)
    except SettingsError as error:
        complaint = "\n  ".join(["The settings cannot be used:", *map(str, error.problems)])
        status = CANNOT_START
    except (StartError, InferenceError, CommandError) as error:
        complaint = str(error)
        status = CANNOT_START
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        # The reader of our output has left, as `head` does.
        status = UNFINISHED
    except Exception:
        # Python would exit with 1, which for `run` means that the job has ended.
        complaint = traceback.format_exc().rstrip()
        status = UNFINISHED
    # The disk may be full, or the terminal may have closed while the node served on.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        if complaint:
            print(complaint, file=sys.stderr)
        sys.stderr.flush()
    # A normal exit would wait for stock AINode's download threads.
    os._exit(status)


def _run_command(words: Sequence[str]) -> int:
    arguments = _parser(words[0] if words else "").parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Progress must reach a pipe too, and a name may hold characters that the encoding lacks.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    return _load(arguments.module).run(arguments)


def _load(module: str) -> ModuleType:
    """Import a command's module only once it is chosen, so that the others do not slow it."""
    return importlib.import_module(f"{__package__}.{module}")


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ainode-batching", description="Dynamic batching for Apache IoTDB's AINode."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, module: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(module=module)
        return subparser

    start = command("start", "Run the node.", "_start")
    _add_home(start, with_host=True)
    start.add_argument("--no-cluster", action="store_true", help="do not contact the ConfigNode")

    explain = command("explain", "Show every setting, its value and its source.", "_explain")
    _add_home(explain, with_host=False)
    explain.add_argument("--json", action="store_true", help="print the settings as JSON")
    for option, read, name, what in (
        ("--device-memory", byte_size, "SIZE", "a GPU of this size, such as 16G"),
        ("--gpus", whole_number(0, 64), "N", "this many GPUs"),
        ("--memory", byte_size, "SIZE", "this much main memory"),
        ("--cores", whole_number(1, 4096), "N", "this many cores"),
    ):
        explain.add_argument(option, type=typed(read), metavar=name, help=f"suppose {what}")

    verify = command("verify", "Compare batched answers with unbatched ones.", "_verify")
    verify.add_argument("model", metavar="MODEL")
    _add_home(verify, with_host=True)
    verify.add_argument(
        "--device", help="cpu, or a GPU's number (default: the first GPU, else cpu)"
    )

    _add_install_sql_arguments(
        command("install-sql", "Add the fleet functions to IoTDB, or upgrade them.", "_sql.install")
    )

    run = command("run", "Run a statement for a fleet of any size, in slices.", "_run.schedule")
    if chosen == "run":
        _load("_run.arguments").add_run_arguments(run)
        _load("_run.schedule").add_schedule_arguments(run)

    demo = command(
        "demo", "Forecast a fleet of meters through a local IoTDB.", "_harness.demo.command"
    )
    demo.add_argument(
        "--keep", action="store_true", help="stay up afterwards, and print SQL to try"
    )

    bench = command("bench", "Measure speed on this machine.", "_harness.bench.command")
    if chosen == "bench":
        _load("_harness.bench.arguments").add_bench_arguments(bench)
    return parser


def _add_home(parser: argparse.ArgumentParser, with_host: bool) -> None:
    parser.add_argument(
        "--home",
        type=_folder,
        default=os.environ.get("IOTDB_AINODE_HOME") or ".",
        metavar="DIR",
        help="AINode's home folder (default: IOTDB_AINODE_HOME, else the working directory)",
    )
    if with_host:
        hosts = parser.add_mutually_exclusive_group()
        for host, what in ("plugin", "inside stock AINode"), ("standalone", "without stock AINode"):
            hosts.add_argument(
                f"--{host}", dest="host", action="store_const", const=host, help=what
            )


def _add_install_sql_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "iotdb", type=_folder, metavar="IOTDB", help="IoTDB's folder, or its lib folder"
    )
    add_connection_arguments(parser)
    parser.add_argument(
        "--jar", type=_path, metavar="FILE", help="write the jar here, for the DataNode to read"
    )
    parser.add_argument("--uri", help="where the DataNode finds that jar, if not at that path")
    parser.add_argument("--model", help="check with this model (default: a built-in one)")


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to reach IoTDB."""
    parser.epilog = (
        "The password is IOTDB_PASSWORD. Without that, it is asked for on a terminal, and is "
        "otherwise IoTDB's default."
    )
    parser.add_argument(
        "--address",
        type=typed(lambda text: parse_address(text, _DATA_NODE_PORT)),
        default=f"127.0.0.1:{_DATA_NODE_PORT}",
        metavar="HOST:PORT",
        help="a DataNode's client port (default: %(default)s)",
    )
    parser.add_argument("--user", default="root", help="(default: %(default)s)")
    parser.add_argument(
        "--ca-certs",
        type=_existing_file,
        metavar="FILE",
        help="use TLS, and trust these certificates",
    )


def typed(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap one of our value readers, so that argparse shows what it expects and was given."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as expected:
            message = f"must be {expected}, not '{printable(text)}'"
            raise argparse.ArgumentTypeError(message) from None

    return convert


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _existing_file(text: str) -> Path:
    if not (file := _path(text)).is_file():
        raise argparse.ArgumentTypeError(f"{file} is not a file")
    return file


def _folder(text: str) -> Path:
    folder = _path(text)
    if not folder.is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a folder")
    return folder
