"""The batches of a DataLoader with a DistributedSampler, from wherever a commit has left them."""

import copy
import random
import sys
import weakref
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def _seeded(indices: list[int], seed: int) -> list[int]:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed % 2**32)
    return indices


class _Indices(list[int]):
    """A worker's generators cannot be saved, so each batch seeds them as it arrives there."""

    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, (list(self), self.seed)


class _Position(NamedTuple):
    epoch: int
    sample: int  # All ranks together have had so many of that epoch.


class _Cutter:
    """Cuts the sampler's order of each epoch into batches, from `start` on and without end."""

    def __init__(
        self, loader: DataLoader[Any], place: tuple[int, int], start: _Position, seed: int
    ) -> None:
        sampler = self._sampler = cast(DistributedSampler[Any], copy.copy(loader.sampler))
        self._count = len(cast(Sized, sampler.dataset))
        vars(self._sampler).update(
            rank=0, num_replicas=1, num_samples=self._count, total_size=self._count
        )
        (self._rank, self._size), self._start, self._seed = place, start, seed
        self._full = self._size * (loader.batch_size or 1)
        self._fewest = self._full if loader.drop_last else self._size  # In a step.
        self._drops = loader.drop_last or self._sampler.drop_last
        if self._count < (self._fewest if self._drops else 1):
            raise ValueError(f"the dataset has {self._count} samples, which make no batch")

    def cut(self, at: _Position) -> tuple[int, _Position]:
        """How many samples the step at that position takes, and the next position."""
        left = self._count - at.sample
        count = min(left - left % self._size if self._drops else left, self._full)
        if not self._drops and 0 < left - count < self._size:  # Every rank needs one in the last.
            count = left - self._size if left >= 2 * self._size else left
        count = max(count, self._fewest)
        is_last = left - count < (self._fewest if self._drops else 1)
        return count, _Position(at.epoch + 1, 0) if is_last else _Position(
            at.epoch, at.sample + count
        )

    def __iter__(self) -> Iterator[_Indices]:
        at, epoch, order = self._start, -1, []
        while True:
            if at.epoch != epoch:
                self._sampler.set_epoch(epoch := at.epoch)
                order = list(self._sampler)
            count, following = self.cut(at)
            own = range(at.sample + self._rank, at.sample + count, self._size)
            indices = _Indices(order[each % len(order)] for each in own)
            indices.seed = hash((self._seed, *at, self._rank)) % 2**63
            yield indices
            at = following


# Apart from their owners: in a cycle of garbage, an iterator takes 5 s to end each of its workers.
_running: "weakref.WeakKeyDictionary[Batches, tuple[_Cutter, Iterator[Any]]]" = (
    weakref.WeakKeyDictionary()
)


class Batches:
    """An iterator over a loader's batches, epoch after epoch, whose position can be restored.

    Give it to steps() too. Each sample comes once in an epoch, also if the number of ranks changes.
    All ranks get equally many batches. To achieve that without repeating samples, an epoch's last
    two batches may have other sizes.

    Args:
        loader: A DataLoader with a DistributedSampler and a batch_size.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        sampler = loader.sampler
        if not isinstance(sampler, DistributedSampler) or loader.batch_size is None:
            raise ValueError(
                "Batches takes a DataLoader with a DistributedSampler and a batch_size"
            )
        self._loader, self._seed = loader, torch.initial_seed()
        self._place = sampler.rank, sampler.num_replicas
        self._follows_world = dist.is_initialized() and self._place == _place_in_world()
        self._at = _Position(0, 0)

    @property
    def epoch(self) -> int:
        """How many epochs are complete, counting the batch that was given last."""
        return self._at.epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the batch that was given last was the last of its epoch."""
        return self._at.epoch > 0 and self._at.sample == 0

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._follows_world and self._place != _place_in_world():
            self._place = _place_in_world()
            _running.pop(self, None)
        if self not in _running:
            cutter = _Cutter(self._loader, self._place, self._at, self._seed)
            options = {name: getattr(self._loader, name) for name in _OPTIONS}
            generator = torch.Generator().manual_seed(
                self._seed
            )  # Or it would draw from the script's.
            loader = DataLoader(
                self._loader.dataset, batch_sampler=cutter, generator=generator, **options
            )
            _running[self] = cutter, iter(loader)
        cutter, batches = _running[self]
        self._at = cutter.cut(self._at)[1]
        return next(batches)

    def state_dict(self) -> dict[str, int]:
        """Returns the position and the seed, for a checkpoint."""
        return {
            "version": 1,
            "epoch": self._at.epoch,
            "sample": self._at.sample,
            "seed": self._seed,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Goes on from a saved position.

        Args:
            state: What state_dict() returned, under any number of ranks.
        """
        if state["version"] > 1:
            raise ValueError(f"the state has version {state['version']}, from a later fusecomm")
        self._at, self._seed = _Position(state["epoch"], state["sample"]), state["seed"]
        _running.pop(self, None)


def _place_in_world() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()
