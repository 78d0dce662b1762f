"""Turns a model's files into a batcher that has passed its self-check."""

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
from .selfcheck import CheckedStrategy, Expected, compute_expected, select_strategy

_log = logging.getLogger(__name__)


class ReferenceFailed(Exception):
    """The reference model could not be loaded. The message is the reason that its process gave."""


class ModelLoader:
    """Loads a model in two stages, so that the pool can start to count memory between them."""

    def __init__(self, command: Load) -> None:
        """Copy the model's files, and import its libraries, which do not count as its memory."""
        self._command = command
        self._preferred = command.strategies[0]
        spec = command.spec
        # Importing torch takes as long as copying and hashing the weights, so the two overlap.
        with ThreadPoolExecutor(1) as background:
            record_future = background.submit(self._prepare_files)
            self._open_model = model_opener(spec, command.device)
        self._record = record_future.result()
        if spec.loader and not self._preferred.packed:
            pkgutil.resolve_name(spec.loader)

    def load_checked(self) -> CheckedStrategy:
        """Load the weights, and return the first strategy that passes the self-check.

        `packed` is the only strategy that serves without the model's library. To keep that library
        out of the pool, its reference runs in another process, and a passed check is remembered.
        """
        strategies = self._command.strategies
        if len(strategies) == 1 or not self._preferred.packed:
            return select_strategy(strategies, self._open_model)
        model = self._open_model(self._preferred.facts)
        if self._record:
            reason = self._record.reason_to_check(model.device)
            if reason is None:
                return select_strategy(strategies[:1], self._open_model)
            _log.info("%s: running the self-check, as %s", model.model_id, reason)
        checked = select_strategy(strategies, self._open_model, self._expected_answers(model.facts))
        if self._record and checked.strategy == 0 and checked.takes_extras:
            self._record.write(model.device)
        return checked

    def _prepare_files(self) -> CheckRecord | None:
        """Put the model's files in place, and return its check record if it can have one."""
        command = self._command
        spec = command.spec
        spec.copy_files()
        # A user's own batcher gets no record, since we have no digest of its code.
        if command.record and self._preferred.batcher == "packed" and len(command.strategies) > 1:
            return CheckRecord(command.record, spec, self._preferred.facts)
        return None

    def _expected_answers(self, facts: ModelFacts) -> Expected:
        command = self._command
        if not command.spec.loader:
            return compute_expected(self._open_model(facts))
        report = run_reference_in_subprocess(
            RunReference(command.spec, command.device, facts, command.threads)
        )
        if isinstance(report, LoadFailed):
            raise ReferenceFailed(report.reason)
        return report.expected


def torch_device(device_id: str) -> str:
    """Return torch's name for a device id such as "cpu" or "0"."""
    return "cpu" if device_id == "cpu" else f"cuda:{device_id}"


def model_opener(spec: ModelSpec, device_id: str) -> Callable[[ModelFacts], Model]:
    """Prepare the device, and return a function that opens the model with given facts.

    The model's files must be in place. Its own library is imported only if its pipeline is used.
    """
    device = torch_device(device_id)
    if device != "cpu" or any(isinstance(facts, PackableFacts) for facts in spec.candidate_facts):
        import torch

        if device != "cpu":
            torch.cuda.set_device(device)
            # TF32 would change answers. Convolutions use it by default, and matrix products do if
            # the environment says so.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def open_pipeline(model_id: str) -> Any:
        assert spec.loader
        return pkgutil.resolve_name(spec.loader)(model_id, device=device, **spec.arguments)

    opener = open_pipeline if spec.loader else None
    return lambda facts: Model(facts, spec.folder, device, opener, spec.model_id)
