"""A process that was started to join a running job, or to wait as a spare until it may."""

import importlib
import logging
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fusecomm import _C, _log
from fusecomm.torch import _compat
from fusecomm.torch.backend import extension, origin, step_hooks
from fusecomm.torch.backend.errors import Error, refusal

_EXIT_TOO_LATE = 75  # By which `fusecomm run` knows that the job is over.
_RANK_VARIABLES = {
    "RANK": "FUSECOMM_RANK",
    "ROLE_RANK": "FUSECOMM_RANK",
    "LOCAL_RANK": "FUSECOMM_LOCAL_RANK",
}
_JOINED = "FUSECOMM_HAS_JOINED"  # In the environment, so that its children are no newcomers either.
_undo: Callable[[], None] | None = None


def is_outside() -> bool:
    return bool(os.environ.get("FUSECOMM_JOIN")) and _JOINED not in os.environ


def await_rank() -> None:
    """In a spare, until its launcher has lost a rank."""
    if (pipe := os.environ.pop("FUSECOMM_SPARE", None)) is None:
        return
    importlib.import_module("torch._dynamo")  # The first optimizer would, for seconds.
    variables = dict(line.split("=", 1) for line in Path(pipe).read_text().splitlines())
    if not variables:
        raise SystemExit(_EXIT_TOO_LATE)
    os.environ.update(variables | {name: variables[ours] for name, ours in _RANK_VARIABLES.items()})


class _SparesEnvironment(type(os.environ)):  # type: ignore[misc]
    """A spare runs ahead until it needs its rank, so that all its imports are done."""

    def __getitem__(self, name: str) -> Any:
        if name in _RANK_VARIABLES or name in _RANK_VARIABLES.values():
            await_rank()
        return super().__getitem__(name)


class _Alone:
    """Until it joins, its groups have their true ranks and sizes, but no peers."""

    has_changed_size = True

    def create_group(
        self, ranks: list[int], timeout: float, gpu: int | None, sharp: _C.Sharp, reproducible: bool
    ) -> _C.Comm:
        store = dist.HashStore()
        return _C.Comm.create(
            timeout, _log.descriptor(), store, 0, 1, gpu, _C.Sharp.OFF, reproducible
        )


def _place_alone(rank: int, size: int) -> _compat.Place:
    """The job's store may have died with rank 0."""
    await_rank()
    rank = int(os.environ["RANK"]) if rank < 0 else rank
    return dist.HashStore(), rank, int(os.environ["WORLD_SIZE"]) if size < 0 else size


def _on_default_group(place: _compat.Place, backend: str, _: timedelta) -> _compat.Place:
    if any(not each.endswith("fusecomm") for each in backend.split(",")):
        return place[0], 0, 1  # Another backend would wait for its peers.
    origin.current = _Alone()
    extension.load().excuse(reductions=False, is_outside=True)
    return place


def _refuse_training_alone(optimizer: torch.optim.Optimizer, loss: Any) -> Any:
    # torch.distributed.checkpoint makes an optimizer's state by a step with a rate of 0.
    if is_outside() and any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
        raise refusal(
            "this process was started to join a running job, and would train alone; that needs "
            "fusecomm.torch.restartable, or DataParallel(survive=True) and its steps()"
        )
    return loss


def prepare() -> None:
    """When the package is imported."""
    global _undo
    if not is_outside():
        return
    if "FUSECOMM_SPARE" in os.environ:
        os.environ.__class__ = _SparesEnvironment
    elif "WORLD_SIZE" not in os.environ:
        os.environ.update(RANK="0", WORLD_SIZE="1")
    _undo = _compat.take_over_start_up(_place_alone, _on_default_group)
    step_hooks.add(_refuse_training_alone)


def join(plan: str, timeout: float, gpu: int | None = None) -> _C.Comm:
    await_rank()
    try:
        comm = _C.Comm.join(plan, timeout, _log.descriptor(), gpu)
    except Error as error:
        if error.status != "peer lost":
            raise
        logging.getLogger("fusecomm").error("%s", error)
        raise SystemExit(_EXIT_TOO_LATE) from None
    os.environ[_JOINED] = "1"
    if _undo is not None:
        _undo()
    return comm
