"""From a model's files to a batcher that has passed its self-check."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..api import ModelFacts
from ..batching import Model
from ..nn.facts import PackableFacts
from ..store.spec import ModelSpec
from .check_record import CheckRecord
from .messages import Load, LoadFailed, RunReference
from .reference import run_reference_in_subprocess
from .selfcheck import CheckedStrategy, Expected, expected_of, first_correct

_log = logging.getLogger(__name__)


class ReferenceFailed(Exception):
    """With the reason as its process gave it."""


class Loading:
    def __init__(self, command: Load) -> None:
        """Imports what the pool will keep, so that it is not counted as the model's memory."""
        self._command = command
        self._first = command.strategies[0]
        spec = command.spec
        # Importing torch takes as long as copying the weights and reading them for their digest.
        with ThreadPoolExecutor(1) as beside:
            record = beside.submit(self._read_files)
            self._open_model = model_opener(spec, command.device)
        self._record = record.result()
        if spec.loader and not self._first.packed:
            pkgutil.resolve_name(spec.loader)

    def checked(self) -> CheckedStrategy:
        """Only our executor serves without the model's library, so only its check runs apart."""
        strategies = self._command.strategies
        record = self._record
        if len(strategies) == 1 or not self._first.packed:
            return first_correct(strategies, self._open_model)
        model = self._open_model(self._first.facts)
        if record:
            if not (reason := record.why_check(model.device)):
                return first_correct(strategies[:1], self._open_model)
            _log.info("%s: running the self-check, as %s", model.model_id, reason)
        checked = first_correct(strategies, self._open_model, self._expected_answers(model.facts))
        if record and checked.strategy == 0 and checked.extras:
            record.write(model.device)
        return checked

    def _read_files(self) -> CheckRecord | None:
        command = self._command
        spec = command.spec
        spec.copy_files()
        # A user's own batcher is code of which we have no digest.
        if command.record and self._first.batcher == "packed" and len(command.strategies) > 1:
            return CheckRecord(command.record, spec, self._first.facts)
        return None

    def _expected_answers(self, facts: ModelFacts) -> Expected:
        command = self._command
        if not command.spec.loader:
            return expected_of(self._open_model(facts))
        report = run_reference_in_subprocess(
            RunReference(command.spec, command.device, facts, command.threads)
        )
        if isinstance(report, LoadFailed):
            raise ReferenceFailed(report.reason)
        return report.expected


def torch_device(device_id: str) -> str:
    return "cpu" if device_id == "cpu" else f"cuda:{device_id}"


def model_opener(spec: ModelSpec, device_id: str) -> Callable[[ModelFacts], Model]:
    """For a model whose files are in place. Its own library is imported only if it is used."""
    device = torch_device(device_id)
    if device != "cpu" or any(isinstance(facts, PackableFacts) for facts in spec.readings):
        import torch

        if device != "cpu":
            torch.cuda.set_device(device)
            # Convolutions take TF32 by default, and matrix products if the environment says so.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def open_pipeline(model_id: str) -> Any:
        assert spec.loader
        return pkgutil.resolve_name(spec.loader)(model_id, device=device, **spec.arguments)

    opener = open_pipeline if spec.loader else None
    return lambda facts: Model(facts, spec.folder, device, opener, spec.model_id)
