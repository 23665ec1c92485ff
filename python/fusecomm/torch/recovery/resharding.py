"""Puts a sharded optimizer's state and weights together from the shards that have survived."""

import torch

from fusecomm.torch._checkpoint import StateSlice
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.optim import checkpoint
from fusecomm.torch.optim.checkpoint import Entries
from fusecomm.torch.optim.partition import Partition
from fusecomm.torch.optim.shards import BucketShard, Shard

_WEIGHT = "fusecomm: weight"


def _with_weights(state: dict[int, Entries], shards: list[Shard]) -> dict[int, Entries]:
    """After a gathering that has failed, only their owners have the new weights."""
    for number, shard in enumerate(shards):
        if isinstance(shard, BucketShard) and shard.is_owned:
            weight = checkpoint.own_entries(shard, {_WEIGHT: shard.elements})[_WEIGHT]
            state[number] = state.get(number, {}) | {_WEIGHT: weight}
    return state


def _extent(weight: torch.Tensor) -> tuple[int, int]:
    if isinstance(weight, StateSlice):
        return weight.start, len(weight.values)
    return 0, weight.numel()


def _gather(
    comm: TensorCommunicator, own: dict[int, Entries], is_whole: bool, sizes: dict[int, int]
) -> dict[int, Entries]:
    """Collective. `sizes` are those of the parameters that are sharded, by their numbers."""
    extents = [(number, *_extent(each[_WEIGHT])) for number, each in own.items() if _WEIGHT in each]
    wholes, all_extents, all_sizes = zip(*comm.all_gather((is_whole, extents, sizes)), strict=True)
    if any(wholes):
        return checkpoint.gather(comm, own if comm.rank == wholes.index(True) else {})
    missing = {number: size for each in all_sizes for number, size in each.items()}
    for number, _, count in {extent for each in all_extents for extent in each}:
        missing[number] -= count
    if any(missing.values()):
        raise refusal(
            "a shard of the optimizer was lost with its rank, and no other replica has it; restart "
            "from a checkpoint. With `sharding` at most half of the ranks, one death is survived"
        )
    return checkpoint.gather(comm, own)


class Resharder:
    def __init__(self, partition: Partition, has_shards: bool) -> None:
        """A newcomer's optimizer has no shards that count, until it has been sharded anew."""
        self._partition, self._has_shards = partition, has_shards
        self._whole: dict[int, Entries] | None = None  # Kept in case that another rank dies.

    @torch.no_grad()
    def reshard(self, comm: TensorCommunicator) -> None:
        """Collective, on the model's new communicator."""
        partition = self._partition
        parameters, own, sizes = partition.parameters(), self._whole or {}, {}
        if self._whole is None and self._has_shards:
            for group in partition.groups if partition.is_gathered else ():
                group.take_in()
            shards = [partition.shards.get(p) or Shard(p) for p in parameters]
            sizes = {
                n: s.parameter.numel() for n, s in enumerate(shards) if isinstance(s, BucketShard)
            }
            own = _with_weights(partition.own_state()["state"], shards)
        self._whole = _gather(comm, own, self._whole is not None, sizes)
        groups = partition.own_state()["param_groups"]
        state = {number: dict(each) for number, each in self._whole.items()}
        for number, entries in state.items():
            parameters[number].copy_(entries.pop(_WEIGHT, parameters[number]))
        partition.shard_anew({"state": state, "param_groups": groups})
        self._whole, self._has_shards = None, True
