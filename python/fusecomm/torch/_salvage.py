"""Puts a sharded optimizer's state and weights together from the shards that have survived."""

import torch

from fusecomm.torch import _checkpoint
from fusecomm.torch._checkpoint import Entries
from fusecomm.torch._errors import refusal
from fusecomm.torch._shards import Shard, SharedOut
from fusecomm.torch.communicator import Communicator

WEIGHT = "fusecomm: weight"


def with_weights(state: dict[int, Entries], shards: list[Shard]) -> dict[int, Entries]:
    """After a gathering that has failed, only their owners have the new weights."""
    for number, shard in enumerate(shards):
        if isinstance(shard, SharedOut) and shard.is_owned:
            weight = _checkpoint.own_entries(shard, {WEIGHT: shard.elements})[WEIGHT]
            state[number] = state.get(number, {}) | {WEIGHT: weight}
    return state


def _extent(weight: torch.Tensor) -> tuple[int, int]:
    if isinstance(weight, _checkpoint.StateSlice):
        return weight.start, len(weight.values)
    return 0, weight.numel()


def gather(
    comm: Communicator, own: dict[int, Entries], is_whole: bool, sizes: dict[int, int]
) -> dict[int, Entries]:
    """Collective. `sizes` are those of the parameters that are shared out, by their numbers."""
    extents = [(number, *_extent(each[WEIGHT])) for number, each in own.items() if WEIGHT in each]
    wholes, all_extents, all_sizes = zip(*comm.all_gather((is_whole, extents, sizes)), strict=True)
    if any(wholes):
        return _checkpoint.gather(comm, own if comm.rank == wholes.index(True) else {})
    missing = {number: size for each in all_sizes for number, size in each.items()}
    for number, _, count in {extent for each in all_extents for extent in each}:
        missing[number] -= count
    if any(missing.values()):
        raise refusal(
            "a shard of the optimizer was lost with its rank, and no other replica has it; restart "
            "from a checkpoint. With `sharding` at most half of the ranks, one death is survived"
        )
    return _checkpoint.gather(comm, own)
