"""At the end of a Join: optimizers and schedulers have stood still on ranks that joined early."""

import gc
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.data_parallel.checkpointing import error_feedback_left_alone
from fusecomm.torch.data_parallel.reducer import Reducer


def _living(kind: type) -> list[Any]:
    """Nothing else knows of an optimizer that has never stepped, or of its schedulers."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _signature(optimizer: Optimizer, numbers: dict[torch.Tensor, int]) -> tuple[str, list[int]]:
    return type(optimizer).__name__, [numbers.get(p, -1) for p in parameters_of(optimizer)]


def _schedulers_of(optimizer: Optimizer) -> list[tuple[str, Any]]:
    """By kind. One that is part of another, as in SequentialLR, is in that one's state."""
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return []
    own = [each for each in _living(LRScheduler) if getattr(each, "optimizer", None) is optimizer]
    parts = [
        part
        for each in own
        for field in vars(each).values()
        if isinstance(field, list | tuple)
        for part in field
    ]
    return [(type(each).__name__, each) for each in own if not any(each is part for part in parts)]


def settings_of(optimizer: Optimizer) -> Any:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def update_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, settings, strict=True):
        group.update(theirs)


def _load_shared(optimizer: Optimizer, theirs: dict[str, Any], local: set[torch.Tensor]) -> None:
    own = optimizer.state_dict()["state"]
    for number, parameter in enumerate(parameters_of(optimizer)):
        if parameter in local:
            theirs["state"].pop(number, None)
            theirs["state"].update({number: own[number]} if number in own else {})
    optimizer.load_state_dict(theirs)


@error_feedback_left_alone()
def catch_up(reducer: Reducer, root: int, is_behind: bool) -> None:
    """Collective."""
    comm, sharded = reducer.comm, reducer.join.optimizers
    inner = [each.partition.inner for each in sharded]
    numbers: dict[torch.Tensor, int] = {p: n for n, p in enumerate(reducer.module.parameters())}
    states = []
    for each in reducer.stepped if comm.rank == root else ():
        if each not in inner:
            schedulers = [(kind, one.state_dict()) for kind, one in _schedulers_of(each)]
            state = each.state_dict() if each not in sharded else settings_of(each)
            states.append((_signature(each, numbers), state, schedulers))
    states = comm.all_gather(states)[root]
    if not is_behind:
        return
    known = [each for each in reducer.stepped if each not in inner]
    if len(known) < len(states):
        known = [
            each
            for each in _living(Optimizer)
            if "param_groups" in vars(each) and each not in inner
        ]
    for signature, state, schedulers in states:
        twins = [each for each in known if _signature(each, numbers) == signature]
        if not twins:
            raise refusal(
                f"rank {root} has a {signature[0]} that this rank lacks; make it before Join"
            )
        for twin in twins:
            if twin in sharded:  # Its state has followed, but a scheduler comes after the step.
                update_settings(twin, state)
            else:
                _load_shared(twin, state, set(reducer.replicated.local_parameters()))
            own = _schedulers_of(twin)
            for kind, theirs in schedulers:
                if alike := [each for each in own if each[0] == kind]:
                    own.remove(alike[0])
                    alike[0][1].load_state_dict(theirs)
