"""Clipping by the norm of gradients that are spread over shards and stages."""

import math
from collections.abc import Callable, Sequence

import torch

from fusecomm.torch import _compat
from fusecomm.torch.backend.tensors import HALVES
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.data_parallel.gradient import Gradient
from fusecomm.torch.data_parallel.join import Event
from fusecomm.torch.data_parallel.step_guard import ensure_reduced
from fusecomm.torch.data_parallel.sync import TensorSync


def _sum_of_squares(tensors: list[torch.Tensor]) -> float:
    wide = (torch.float32 if each.dtype in HALVES else None for each in tensors)
    norms = [
        torch.linalg.vector_norm(each.detach().to_dense(), dtype=dtype).double()
        for each, dtype in zip(tensors, wide, strict=True)
    ]
    return float(torch.stack(norms).square().sum()) if norms else 0.0


@_compat.not_compiled
def clip(
    modules: Sequence[torch.nn.Module],
    max_norm: float,
    optimizer: object = None,
    sum_over_stages: Callable[[float], float] = float,
    counted_elsewhere: torch.Tensor | None = None,
) -> float:
    """Collective. Returns the norm before clipping."""
    whole: dict[torch.Tensor, Gradient | None] = {}
    scattered: list[TensorSync] = []
    counted_twice, of_all_ranks, local = 0.0, 0.0, []
    for module in modules:
        if not isinstance(module, DataParallel):
            whole |= dict.fromkeys(module.parameters())
            continue
        ensure_reduced(module.reducer, optimizer)
        buckets = module.reducer.buckets
        if ignored := module.reducer.replicated.local_parameters():
            module.reducer.join.announce(module.reducer.comm, Event.LOCAL_NORM)
            local += (gradients := [p.grad for p in ignored if p.grad is not None])
            of_all_ranks += module.reducer.comm.total(_sum_of_squares(gradients), "local gradients")
        if not buckets.sharding:
            whole |= buckets.gradients
        elif buckets.sync and any(p.grad is not None for p in buckets.gradients):
            scattered.append(buckets.sync)
            if counted_elsewhere in buckets.gradients:
                comm, shards = module.reducer.comm, buckets.sharding["sharding"]
                index = list(map(id, buckets.gradients)).index(id(counted_elsewhere))
                squares = _sum_of_squares([buckets.sync.shard(index)[2]])
                counted_twice += comm.total(squares, "the tied weight") * shards / comm.size
    own = [p.grad for p in whole if p.grad is not None and p is not counted_elsewhere]
    squares = _sum_of_squares(own) + sum(sync.norm() ** 2 for sync in scattered)
    norm = math.sqrt(sum_over_stages(squares + of_all_ranks - counted_twice))
    factor = min(max_norm / (norm + 1e-6), 1.0)
    if factor == 1:
        return norm
    for parameter, gradient in whole.items():
        if gradient is not None:
            gradient.scale(factor)
        elif parameter.grad is not None:
            parameter.grad.data.mul_(factor)
    for each in local:
        each.data.mul_(factor)
    for sync in scattered:
        for index in range(len(sync.parameters)):
            sync.shard(index)[2].mul_(factor)
    return norm
