"""Batch sizes and grids. Nothing here communicates."""

from dataclasses import dataclass
from typing import Literal, get_args

from fusecomm import _C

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
    return Batch(**_C.solve_batch(dict(locals())))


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
    if axis not in get_args(Axis):
        raise ValueError(f"the axis is {axis!r}; it must be one of {', '.join(get_args(Axis))}")
    return _C.grid_ranks(_C.Axis[axis.upper()], rank, world_size, tp, pp, sharding, order)
