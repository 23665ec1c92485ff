"""Sees to it that any optimizer steps only on gradients that were averaged with success."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fusecomm.torch import _compat
from fusecomm.torch.backend import step_hooks
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.data_parallel.join import Event
from fusecomm.torch.data_parallel.reducer import Reducer, edited_too_early, reducers, reducers_of


def _unreduced(
    reducer: Reducer, parameters: Iterable[torch.Tensor], optimizer: object
) -> set[torch.Tensor]:
    """Those of `parameters` whose gradient may still be this rank's own."""
    is_in_step = reducer.is_in_step()
    has_used_last = (
        optimizer is not None and reducer.stepped.get(optimizer, 0) == reducer.reductions
    )
    if has_used_last and not is_in_step:
        reducer.buckets.refresh()
    gradients = reducer.buckets.gradients
    ours = [p for p in parameters if p in gradients]
    if is_in_step and ours and _compat.current_backward_pass() != -1:
        raise refusal("an optimizer cannot step inside backward, before the gradients' average")
    return {p for p in ours if (has_used_last or gradients[p].is_local) and p.grad is not None}


def _reduce_now(reducer: Reducer, unreduced: set[torch.Tensor]) -> None:
    """Collective. Averages what backward has not, as after no_sync(), unless it was edited."""
    gradients = list(reducer.buckets.gradients.values())
    differing = reducer.comm.differing(each.parameter.grad for each in gradients)
    if not any(differing) and reducer.tokens is None and not reducer.buckets.sharding:
        for gradient in gradients:
            gradient.set_averaged()
        reducer.reductions += 1
        return
    edited = [
        number
        for number, each in enumerate(gradients)
        if differing[number] and (each.is_local or each.parameter in unreduced) and each.is_edited()
    ]
    (number,) = reducer.comm.maximum([max(edited, default=-1)], "edited gradients")
    if number >= 0:
        raise edited_too_early(gradients[number])
    reducer.average()


def ensure_reduced(reducer: Reducer, optimizer: object) -> None:
    """Collective. Afterwards the gradients are averaged."""

    def check() -> None:
        buckets = reducer.buckets
        unreduced = _unreduced(reducer, buckets.gradients, optimizer)
        edited = bool(buckets.sharding) and any(g.is_edited() for g in buckets.gradients.values())
        reducer.join.announce(reducer.comm, Event.CHECK)
        any_unreduced, any_edited = reducer.share_gradient_flags(bool(unreduced), edited)
        if any_edited:
            raise refusal(
                "gradients have changed since backward, and with reduce_scatter=True that would be "
                "lost: clip with this optimizer's clip_grad_norm_(), or leave that option out"
            )
        if any_unreduced:
            _reduce_now(reducer, unreduced)

    reducer.communicate(check, decides_step=True)


def _reduce_unannounced(reducer: Reducer, unreduced: set[torch.Tensor]) -> None:
    reducer.comm.require_all("a step on gradients that backward has not averaged")
    _reduce_now(reducer, unreduced)


def _reduce_for(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> None:
    # A parameter may be in several models, of which one is enough to average it.
    for reducer in reversed(list(reducers)):
        unreduced = _unreduced(reducer, parameters, optimizer)
        for other in reducers if unreduced else ():
            unreduced -= other.buckets.gradients.keys() - _unreduced(other, parameters, optimizer)
        # Zeros, as torch.distributed.checkpoint sets them, are the same everywhere.
        gradients = reducer.buckets.gradients
        if any(not gradients[p].is_zeroed() for p in unreduced):
            work = functools.partial(_reduce_unannounced, reducer, unreduced)
            reducer.communicate(work, decides_step=True)
        if reducer.recovery.survives:  # Work on a GPU may have failed since.
            reducer.communicate(lambda: None, decides_step=True)
        if reducer.recovery.is_step_dropped:
            for parameter in gradients.keys() & parameters:
                parameter.grad = None
        if reducer.buckets.sharding and any(
            p in gradients and p.grad is not None for p in parameters
        ):
            raise refusal(
                "with reduce_scatter=True a rank has only a shard of the averaged gradients, so "
                "all of the model's optimizers need that option; or leave it out"
            )


def _make_sparse(reducer: Reducer, parameter: torch.Tensor) -> None:
    gradients = reducer.buckets.gradients
    reducer.join.announce(reducer.comm, Event.SPARSE, list(map(id, gradients)).index(id(parameter)))
    gradients[parameter].sparsity.restore(reducer.comm)


@_compat.not_compiled
def _before_closure(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for reducer in reducers:
        reducer.drift.before_step(optimizer, reducer.buckets.gradients)


def _before_step(optimizer: torch.optim.Optimizer, loss: Any) -> Any:
    parameters = parameters_of(optimizer)
    _reduce_for(optimizer, parameters)
    for parameter in parameters if isinstance(optimizer, torch.optim.SparseAdam) else ():
        for reducer in reducers_of([parameter])[-1:] if parameter.grad is not None else ():
            reducer.communicate(
                functools.partial(_make_sparse, reducer, parameter), decides_step=True
            )
            parameter.grad = None if reducer.recovery.is_step_dropped else parameter.grad
    # Its line search must take the same course on all ranks.
    if loss is not None and isinstance(optimizer, torch.optim.LBFGS):
        for reducer in reducers_of(parameters)[-1:]:
            mean = reducer.comm.total(float(loss), "the loss") / reducer.comm.size
            loss = torch.full_like(torch.as_tensor(loss), mean)
    return loss


@_compat.not_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for reducer in reducers_of(parameters_of(optimizer)):
        reducer.stepped[optimizer] = reducer.reductions


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_closure)
    step_hooks.add(_before_step)
    register_optimizer_step_post_hook(_after_step)
