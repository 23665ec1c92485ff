"""Sees to it that any optimizer steps only on gradients that were averaged with success."""

import functools
from ctypes import byref, c_void_p
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fusecomm import _abi
from fusecomm.torch import _gpu
from fusecomm.torch._errors import refusal
from fusecomm.torch._memory import tensor_at
from fusecomm.torch._reducer import Reducer, reducers
from fusecomm.torch._survival import is_joiner

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _reducers_of(parameters: list[torch.Tensor]) -> list[Reducer]:
    return [each for each in reducers if not each.buckets.gradients.keys().isdisjoint(parameters)]


def check_registered(optimizer: torch.optim.Optimizer) -> None:
    if is_joiner() and all(each.survival is None or each.survival.is_outside for each in reducers):
        raise refusal(
            "this process was started to join a running job, and would train alone; that needs "
            "DataParallel(survive=True) and its steps()"
        )
    for reducer in reducers:
        registered = reducer.survival.registered if reducer.survival else None
        if (
            registered is not None
            and optimizer not in registered
            and _reducers_of(_parameters_of(optimizer))
        ):
            raise refusal("give steps() every optimizer, or a new rank would lack its state")


def _settle(reducer: Reducer, doubted: set[torch.Tensor]) -> None:
    reducer.comm._require_all("a step on gradients that backward has not averaged")
    reducer.settle(doubted)


def _settle_gradients(optimizer: torch.optim.Optimizer) -> None:
    parameters = _parameters_of(optimizer)
    # A parameter may be in several models, of which one is enough to average it.
    for reducer in reversed(list(reducers)):
        doubted = reducer.doubts(parameters, optimizer)
        for other in reducers if doubted else ():
            doubted -= other.buckets.gradients.keys() - other.doubts(parameters, optimizer)
        # Zeros, as torch.distributed.checkpoint sets them, are the same everywhere.
        gradients = reducer.buckets.gradients
        if any(not gradients[p].is_zeroed() for p in doubted):
            reducer.with_peers(functools.partial(_settle, reducer, doubted), decides_step=True)
        if reducer.survival and reducer.survival.is_dropped:
            for parameter in gradients.keys() & parameters:
                parameter.grad = None
        if reducer.buckets.scattering and any(
            p in gradients and p.grad is not None for p in parameters
        ):
            raise refusal(
                "with reduce_scatter=True a rank has only a shard of the averaged gradients, so "
                "all of the model's optimizers need that option; or leave it out"
            )
    for parameter in parameters if isinstance(optimizer, torch.optim.SparseAdam) else ():
        if (
            parameter.grad is not None
            and not parameter.grad.is_sparse
            and _reducers_of([parameter])
        ):
            parameter.grad = parameter.grad.to_sparse(1)


def _gate_on_gpu(optimizer: Any) -> None:
    """An aborted collective lets its stream go on, with garbage. A fused optimizer skips its step
    on a flag, as it does for GradScaler; any other has to wait for the stream."""
    device = next((p.device for p in _parameters_of(optimizer) if p.device.type == _gpu.TYPE), None)
    flag = c_void_p()
    if device is not None:
        _abi.call("gpu_check", device.index, byref(flag))
    if device is None or not flag:
        return
    if all(group.get("fused") for group in optimizer.param_groups):
        failed = tensor_at(flag.value, 1, torch.float32, device, None)[0]
        given = optimizer.__dict__.get("found_inf")
        optimizer.__dict__.setdefault("_found_inf_as_given", given)
        optimizer.found_inf = failed.clone() if given is None else failed.maximum(given.to(device))
    elif not _gpu.runtime.is_current_stream_capturing():
        _gpu.runtime.current_stream(device).synchronize()
        _abi.call("gpu_check", device.index, None)


@torch._disable_dynamo
def _prepare(optimizer: torch.optim.Optimizer) -> None:
    check_registered(optimizer)
    if reducers:
        _settle_gradients(optimizer)
    if _gpu.IS_BUILT:
        _gate_on_gpu(optimizer)


def _before_step(
    optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Arguments | None:
    if getattr(optimizer, "_guards_itself", False):
        return None
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        _prepare(optimizer)
        return None

    def guarded() -> Any:
        loss = closure()
        _prepare(optimizer)
        # Its line search must take the same course on all ranks.
        if isinstance(optimizer, torch.optim.LBFGS):
            for reducer in _reducers_of(_parameters_of(optimizer))[-1:]:
                mean = reducer.comm._total(float(loss), "the loss") / reducer.comm.size
                loss = torch.full_like(torch.as_tensor(loss), mean)
        return loss

    if len(arguments) > 1:
        return (arguments[0], guarded, *arguments[2:]), keywords
    return arguments, keywords | {"closure": guarded}


@torch._disable_dynamo
def _after_step(optimizer: Any, *_: object) -> None:
    for reducer in _reducers_of(_parameters_of(optimizer)):
        reducer.stepped[optimizer] = reducer.averagings
    if "_found_inf_as_given" in optimizer.__dict__:
        optimizer.found_inf = optimizer.__dict__.pop("_found_inf_as_given")
        if optimizer.found_inf is None:
            del optimizer.found_inf


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
