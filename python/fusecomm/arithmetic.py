"""Batch sizes and grids. Nothing here communicates."""

from dataclasses import dataclass
from typing import Literal, get_args

from fusecomm import _C

Axis = Literal["tp", "dp", "pp", "sharding", "replica"]


@dataclass(frozen=True)
class Batch:
    """The answer of solve_batch(), with 0 for a value that the question does not determine.

    A step is one of the optimizer, and an iteration is one micro-batch of one rank.

    Attributes:
        dp: The number of ranks that see different data.
        global_batch: The samples of all ranks in a step.
        micro_batch: The samples in an iteration.
        accumulation: The iterations in a step.
        global_batch_tokens: The tokens of all ranks in a step.
        steps_per_epoch: The whole steps in one pass over the data set.
        iterations_per_epoch: The iterations of those steps.
        samples_left_per_epoch: The rest of the data set, too few samples for another step.
        steps: The steps of the whole run.
        iterations: The iterations of the whole run.
        tokens_left: The rest of the token budget.
        working: The calculations, one a line.
    """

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
    """Solves global batch = micro-batch x accumulation x dp, and counts the steps of a run.

    Give `dp` or `world_size`, and any two of the other three values. 0 means "not given".

    Args:
        dp: The number of ranks that see different data.
        world_size: The number of all ranks, which is dp x tp x pp.
        tp: The degree of tensor parallelism, 1 if it is not given.
        pp: The number of pipeline stages, 1 if it is not given.
        global_batch: The samples of all ranks in one optimizer step.
        global_batch_tokens: The same, in tokens.
        micro_batch: The samples in one forward pass of one rank.
        accumulation: The micro-batches of one rank in a step.
        sequence_length: The tokens in a sample. Any number of tokens needs it.
        dataset_samples: The samples in the data set.
        dataset_tokens: The same, in tokens.
        epochs: The passes over the data set.
        token_budget: The tokens to train on in all.

    Raises:
        Error: The values do not divide, or contradict each other. The message names the nearest
            that work.
    """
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
    """Returns the members of a rank's group in a grid, numbered as in Megatron-LM.

    Args:
        axis: The kind of group: "tp", "dp" or "pp"; "sharding" for the ranks that hold one replica
            between them; or "replica" for those that hold the same shard.
        rank: The rank whose group is wanted.
        world_size: The number of all ranks. What `tp` and `pp` leave of it is dp.
        tp: The degree of tensor parallelism.
        pp: The number of pipeline stages.
        sharding: The size of a sharding group, which must divide dp.
        order: The axes, beginning with the one whose ranks are adjacent.
    """
    if axis not in get_args(Axis):
        raise ValueError(f"the axis is {axis!r}; it must be one of {', '.join(get_args(Axis))}")
    return _C.grid_ranks(_C.Axis[axis.upper()], rank, world_size, tp, pp, sharding, order)
