"""The command `install-sql`, which registers the fleet functions in IoTDB.

An installed function is replaced only after the new code has passed a check under a trial name.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from iotdb.ainode.core.inference.families.registry import builtin_families, packed_models
from iotdb.utils.exception import StatementExecutionException

from .._errors import CommandError
from .build import Builder
from .query import query
from .session import Server, literal

# The functions share all their Java code, so checking one checks all.
_CHECKED_FUNCTION = "fleet_forecast"
_TRIAL_FUNCTION = "fleet_forecast_trial"
# This series is constant, at the times 0 and 199, so for most models the node answers it without
# loading the model.
# IoTDB has no VALUES, and we create nothing, so the rows come from a table that is always there.
_CHECK_DATA = (
    "SELECT CAST(199 * reserved AS TIMESTAMP) AS time, 1 AS reading "
    "FROM information_schema.keywords"
)
_CHECK_HORIZON = 4


class CheckFailed(CommandError):
    """The function was built and IoTDB took it, but a statement with it failed."""


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    server = Server.from_arguments(arguments)
    try:
        outcome = install_function(
            server, arguments.iotdb, jar=arguments.jar, uri=arguments.uri, model_id=arguments.model
        )
    except CheckFailed as error:
        print(error, file=sys.stderr)
        return 1
    print(outcome)
    return 0


def install_function(
    server: Server,
    iotdb: Path,
    *,
    jar: Path | None = None,
    uri: str | None = None,
    model_id: str | None = None,
) -> str:
    """Build, register and check the functions, and return a summary for the user.

    They are compiled against the jars in `iotdb` and written to `jar`. The DataNode reads that
    file, or `uri` if it is given.
    """
    builder = Builder(iotdb)
    with server.session() as session, tempfile.TemporaryDirectory() as scratch:
        old_classes = _drop_leftovers_and_list(session, builder.class_names)
        model_id = model_id or _choose_model(session)
        # IoTDB often runs as another user.
        Path(scratch).chmod(0o755)
        jar = (jar or Path(scratch) / "fleet.jar").resolve()
        uri = uri or jar.as_uri()
        if old_classes != builder.class_names:
            builder.build(jar)
            if old_classes:
                _check_under_trial_name(
                    session, builder.class_names[_CHECKED_FUNCTION], uri, model_id
                )
        names_by_outcome: dict[str, list[str]] = {}
        for name, class_name in builder.class_names.items():
            outcome = _register(session, name, old_classes.get(name), class_name, uri)
            names_by_outcome.setdefault(outcome, []).append(name)
        _check(
            session,
            _CHECKED_FUNCTION,
            model_id,
            f"{_CHECKED_FUNCTION} is installed, but its check failed",
        )
    sentences = (f"{outcome}: {', '.join(names)}." for outcome, names in names_by_outcome.items())
    return (
        f"{' '.join(sentences)} A test query reached the AINode, which accepts requests for "
        f"{model_id}. The test does not show that the model loads or runs."
    )


def _drop_leftovers_and_list(session: Any, functions: Collection[str]) -> dict[str, str]:
    """Drop what an interrupted installation left, and return each working function's class."""
    installed = {}
    for name, _, class_name, state in query(session, "SHOW FUNCTIONS").itertuples(index=False):
        if name.lower() in functions and state == "AVAILABLE":
            installed[name.lower()] = class_name
        elif name.lower() in (*functions, _TRIAL_FUNCTION):
            _drop(session, name)
    return installed


def _check_under_trial_name(session: Any, class_name: str, uri: str, model_id: str) -> None:
    _create(session, _TRIAL_FUNCTION, class_name, uri)
    try:
        _check(
            session,
            _TRIAL_FUNCTION,
            model_id,
            f"The old {_CHECKED_FUNCTION} stays, as the new one failed",
        )
    finally:
        _drop(session, _TRIAL_FUNCTION)


def _register(session: Any, name: str, old_class: str | None, class_name: str, uri: str) -> str:
    """Create or replace one function, and return the word for what was done."""
    if old_class == class_name:
        return "Up to date"
    if not old_class:
        _create(session, name, class_name, uri)
        return "Installed"
    _drop(session, name)
    try:
        _create(session, name, class_name, uri)
    except BaseException:
        # The DataNodes keep the jar of a dropped function, so the old one can be restored.
        _create(session, name, old_class, None)
        raise
    return "Upgraded"


def _create(session: Any, name: str, class_name: str, uri: str | None) -> None:
    source = f" USING URI {literal(uri)}" if uri else ""
    try:
        session.execute_non_query_statement(
            f"CREATE FUNCTION {name} AS {literal(class_name)}{source}"
        )
    except StatementExecutionException as error:
        if not uri or "check the URI" not in str(error):
            raise
        raise CommandError(
            f"The DataNode cannot read {uri}. Run this command on the DataNode's machine, with "
            "--jar naming a file that IoTDB can read. If IoTDB sees that file under another "
            "path, as in a container, give that with --uri."
        ) from None


def _drop(session: Any, name: str) -> None:
    session.execute_non_query_statement(f"DROP FUNCTION {name}")


def _choose_model(session: Any) -> str:
    """Return a model for the check, and prefer one that is active."""
    active = set()
    # With no AINode, the check says so better than SHOW MODELS does.
    with contextlib.suppress(StatementExecutionException):
        models = query(session, "SHOW MODELS")
        active = set(models["ModelId"][models["State"] == "active"])
    classic_forecasters = [
        name
        for name, family in builtin_families().items()
        if not (family.files or family.read_facts({}).labels_rows)
    ]
    choices = [*packed_models(), *classic_forecasters]
    return next((model for model in choices if model in active), choices[0])


def _check(session: Any, function: str, model_id: str, failure: str) -> None:
    """Forecast one series with the function, or raise CheckFailed that starts with `failure`."""
    try:
        statuses = query(
            session,
            f"SELECT status FROM {function}(data => ({_CHECK_DATA}) ORDER BY time, "
            f"model_id => {literal(model_id)}, output_interval => 1, "
            f"output_length => {_CHECK_HORIZON})",
        )["status"].tolist()
    except StatementExecutionException as error:
        raise CheckFailed(f"{failure}: {error}") from None
    if statuses != ["ok"] * _CHECK_HORIZON:
        raise CheckFailed(f"{failure}: its statuses were {statuses}")
