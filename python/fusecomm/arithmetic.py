"""Batch sizes and grids. Nothing here communicates."""

from ctypes import byref, c_int, c_size_t
from dataclasses import dataclass, fields
from typing import Literal

from fusecomm import _abi, _binding

Axis = Literal["tp", "dp", "pp", "sharding", "replica"]


@dataclass(frozen=True)
class Batch:
    """Steps are the optimizer's, and iterations one rank's micro-batches. 0: not determined."""

    dp: int
    global_batch: int
    micro_batch: int
    accumulation: int
    global_batch_tokens: int
    steps_per_epoch: int
    iterations_per_epoch: int
    samples_left_per_epoch: int
    steps: int
    iterations: int
    tokens_left: int
    working: str


def solve_batch(
    *,
    dp: int = 0,
    world_size: int = 0,
    tp: int = 0,
    pp: int = 0,
    global_batch: int = 0,
    global_batch_tokens: int = 0,
    micro_batch: int = 0,
    accumulation: int = 0,
    sequence_length: int = 0,
    dataset_samples: int = 0,
    dataset_tokens: int = 0,
    epochs: int = 0,
    token_budget: int = 0,
) -> Batch:
    """From dp and any two of the global batch, the micro-batch and accumulation, gives the rest."""
    question = _binding.BatchQuestion(**locals())
    answer = _abi.fill(_binding.BatchAnswer(), "batch_solve", byref(question))
    values = {field.name: getattr(answer, field.name) for field in fields(Batch)}
    return Batch(**{**values, "working": answer.working.decode()})


def grid_ranks(
    axis: Axis,
    rank: int,
    world_size: int,
    *,
    tp: int = 1,
    pp: int = 1,
    sharding: int = 1,
    order: str = "tp-dp-pp",
) -> list[int]:
    """The members of `rank`'s group along an axis, numbered as in Megatron-LM."""
    if axis not in _abi.AXES:
        raise ValueError(f"the axis is {axis!r}; it must be one of {', '.join(_abi.AXES)}")
    options = _binding.GridOptions(tp=tp, pp=pp, sharding=sharding, order=order.encode())
    ranks, count = (c_int * max(world_size, 0))(), c_size_t()
    position = _abi.AXES.index(axis)
    _abi.call(
        "grid_ranks",
        byref(options),
        world_size,
        rank,
        position,
        ranks,
        len(ranks),
        byref(count),
    )
    return list(ranks[: count.value])
