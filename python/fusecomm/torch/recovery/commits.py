"""The state of objects as blocks of the library's snapshots.

Each tensor is a block, so that those which ranks have alike are never sent. They are followed by a
block with the rest of that object's state, and the last block is an index of the objects.
"""

import functools
import io
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import empty as empty_dtensor

from fusecomm import _C
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.recovery.job import Job

_MeshKey = tuple[tuple[str, ...] | None, int, tuple[int, ...]]  # Names, dimensions and ranks.
_BYTES_IN_A_READ = 64 << 20


class Source(Protocol):
    """What a Reader needs of the library's snapshots."""

    def info(self, comm: _C.Comm) -> tuple[int, int, int]: ...
    def block_count(self, rank: int) -> int: ...
    def block(self, rank: int, index: int) -> tuple[int, int]: ...
    def read(self, comm: _C.Comm, wishes: Sequence[tuple[int, int, int]]) -> None: ...


class _Sharding(NamedTuple):
    mesh: _MeshKey
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    corner: tuple[int, ...]  # Of this rank's piece.


class _Stored(NamedTuple):
    block: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    device: torch.device
    sharding: _Sharding | None

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="cpu")


def _tensor(number: int) -> None:
    """Stands for a tensor in a pickle."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_meta)
        if not isinstance(value, DTensor) and not (is_plain and is_dense):
            return NotImplemented
        self.tensors.append(value)
        return _tensor, (len(self.tensors) - 1,)


def _pickled(state: Any) -> tuple[bytes, list[torch.Tensor]]:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(state)
    return file.getvalue(), pickler.tensors


def _unpickled(pickled: bytes, tensors: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_tensor = (module, name) == (__name__, "_tensor")
            return tensors.__getitem__ if is_tensor else super().find_class(module, name)

    return Unpickler(io.BytesIO(pickled)).load()


def _key_of(mesh: DeviceMesh) -> _MeshKey:
    return mesh.mesh_dim_names, mesh.ndim, tuple(mesh.mesh.flatten().tolist())


def _corner_of(tensor: DTensor) -> tuple[int, ...]:
    return tuple(tensor.__create_chunk_list__()[0].offsets)


class Writer:
    def __init__(self, snapshots: _C.Snapshots) -> None:
        self.snapshots, self._count = snapshots, 0
        self._shardings: dict[object, _Sharding] = {}

    def _add(self, address: int, size: int) -> int:
        self.snapshots.add(self._count, address, size)
        self._count += 1
        return self._count - 1

    def _add_pickle(self, value: Any) -> int:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        return self._add(data.data_ptr(), data.nbytes)

    def _sharding_of(self, tensor: DTensor) -> _Sharding:
        key = id(tensor.device_mesh), tensor.placements, tuple(tensor.shape), tensor.stride()
        if key not in self._shardings:
            self._shardings[key] = _Sharding(
                _key_of(tensor.device_mesh), *key[1:], _corner_of(tensor)
            )
        return self._shardings[key]

    def _add_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        sharding = self._sharding_of(tensor) if isinstance(tensor, DTensor) else None
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        is_bytewise = (
            tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        )
        dense = tensor if is_bytewise else tensor.to("cpu", copy=True).resolve_conj().resolve_neg()
        block = self._add(dense.data_ptr(), dense.nbytes)
        return block, dense.dtype, tuple(dense.shape), dense.stride(), tensor.device, sharding

    @torch.no_grad()
    def stage(self, header: Any, states: Iterable[tuple[str, Any]]) -> None:
        """Copies them for the snapshots' next commit. Each comes with the name of its kind."""
        self._count, index = 0, []
        for kind, state in states:
            try:
                pickled, tensors = _pickled(state)
            except (pickle.PickleError, AttributeError, TypeError) as error:
                raise TypeError(f"the state of {kind} cannot be pickled: {error}") from error
            index.append((kind, self._add_pickle((list(map(self._add_tensor, tensors)), pickled))))
        self._add_pickle((header, index))


class Reader:
    """Of a commit, by default the last. Ranks read what they like, and all then call finish()."""

    def __init__(self, job: Job, is_alone: bool = False, source: Source | None = None) -> None:
        """A process that `is_alone` reads as if it were the only rank."""
        self._job, self._source, comm = job, source or job.snapshots, job.comm
        self.ranks, former, _ = self._source.info(comm.native)
        self.is_resized = is_alone or self.ranks != comm.size
        self.has_own = not self.is_resized or former >= 0
        self.own = max(former, 0) if self.is_resized else comm.rank
        self.device: torch.device | None = None  # For tensors that were on another of its type.
        self._meshes: dict[_MeshKey, DeviceMesh] = {}
        self.live_states: Callable[[], Iterable[Any]] = tuple  # In which to find the meshes.
        ranks = range(self.ranks) if self.is_resized else [self.own]
        last = [(rank, self._source.block_count(rank) - 1) for rank in ranks]
        self._indices = dict(zip(ranks, self._read_pickles(last), strict=True))
        self._entries: dict[int, dict[int, tuple[list[_Stored], bytes]]] = {}

    @property
    def header(self) -> Any:
        return self._indices[self.own][0]

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, _ in self._indices[self.own][1]]

    def _read(self, wishes: list[tuple[int, int, int]]) -> bool:
        """Each has a rank, an index and an address. False if no rank has a wish."""
        comm = self._job.comm
        if not comm.maximum([bool(wishes)], "rolling back", self._job.timeout)[0]:
            return False
        self._source.read(comm.native, wishes)
        return True

    def finish(self) -> None:
        while self._read([]):
            pass

    def blocks(self, rank: int) -> list[tuple[int, int]]:
        """The sizes and fingerprints of all that a rank has committed."""
        return [self._source.block(rank, i) for i in range(self._source.block_count(rank))]

    def data_of(self, blocks: Iterable[tuple[int, int]]) -> Iterator["array[int]"]:
        """Each is given by its rank and its index. They are read a few at a time."""
        left = list(blocks)[::-1]
        while left:
            batch, total = [], 0
            while left and total < _BYTES_IN_A_READ:
                size = self._source.block(*left[-1])[0]
                batch.append((left.pop(), array("B", [0]) * size))
                total += size
            self._read([(*block, data.buffer_info()[0]) for block, data in batch])
            yield from (data for _, data in batch)

    def _read_pickles(self, blocks: list[tuple[int, int]]) -> list[Any]:
        return list(map(pickle.loads, self.data_of(blocks)))

    def _entry(self, number: int, rank: int) -> tuple[list[_Stored], bytes]:
        if rank not in self._indices:
            last = self._source.block_count(rank) - 1
            (self._indices[rank],) = self._read_pickles([(rank, last)])
        entries = self._entries.setdefault(number, {})
        if rank not in entries:
            if [kind for kind, _ in self._indices[rank][1]] != self.kinds:
                raise indivisible(
                    f"ranks {self.own} and {rank} have given steps() different objects"
                )
            ((stored, pickled),) = self._read_pickles([(rank, self._indices[rank][1][number][1])])
            entries[rank] = [_Stored(*each) for each in stored], pickled
        return entries[rank]

    def fingerprints(self, number: int, rank: int) -> list[int | None]:
        """Of the tensors in that rank's state of an object, in their order; None for a DTensor."""
        block = functools.partial(self._source.block, rank)
        return [
            None if each.sharding else block(each.block)[1] for each in self._entry(number, rank)[0]
        ]

    def state(self, number: int, rank: int | None = None, on_cpu: bool = False) -> Any:
        """That of an object, by default this rank's. DTensors are sharded for the ranks of now."""
        rank = self.own if rank is None else rank
        stored, pickled = self._entry(number, rank)
        whole = {
            i: each.empty()
            for i, each in enumerate(stored)
            if not (each.sharding and self.is_resized)
        }
        if whole:
            self._read([(rank, stored[i].block, each.data_ptr()) for i, each in whole.items()])
        if on_cpu:
            return _unpickled(pickled, list(whole.values()))
        tensors = [
            self._placed(whole.pop(i), each) if i in whole else self._resharded(number, i, each)
            for i, each in enumerate(stored)
        ]
        return _unpickled(pickled, tensors)

    def _mesh(self, key: _MeshKey) -> DeviceMesh:
        if not self._meshes:
            tensors = (each for state in self.live_states() for each in _pickled(state)[1])
            meshes = {each.device_mesh for each in tensors if isinstance(each, DTensor)}
            self._meshes = {_key_of(mesh): mesh for mesh in meshes}
        alike = [mesh for other, mesh in self._meshes.items() if other[:2] == key[:2]]
        if key not in self._meshes and len(alike) != 1:
            raise refusal(
                f"{len(alike)} meshes of the given objects fit one of the last commit, with the "
                f"dimensions {key[0]}; give steps() the model, and name the dimensions"
            )
        return self._meshes[key] if key in self._meshes else alike[0]

    def _placed(self, values: torch.Tensor, stored: _Stored) -> torch.Tensor:
        is_like_ours = self.device is not None and self.device.type == stored.device.type
        values = values.to(self.device if is_like_ours else stored.device)
        if (sharding := stored.sharding) is None:
            return values
        mesh, shape = self._mesh(sharding.mesh), torch.Size(sharding.shape)
        return DTensor.from_local(
            values, mesh, sharding.placements, shape=shape, stride=sharding.stride
        )

    def _resharded(self, number: int, position: int, stored: _Stored) -> torch.Tensor:
        """It reads only the pieces that overlap this rank's."""
        sharding = stored.sharding
        assert sharding is not None
        if any(each.is_partial() for each in sharding.placements):
            raise indivisible("a DTensor is a partial sum")
        made = empty_dtensor(
            sharding.shape,
            dtype=stored.dtype,
            device_mesh=self._mesh(sharding.mesh),
            placements=sharding.placements,
        )
        local, corner = made.to_local(), _corner_of(made)
        pieces = {}
        for rank in range(self.ranks):
            theirs = self._entry(number, rank)[0][position]
            assert theirs.sharding is not None
            here, there = [], []
            for own, length, other, other_length in zip(
                corner, local.shape, theirs.sharding.corner, theirs.shape, strict=True
            ):
                start, stop = max(own, other), min(own + length, other + other_length)
                here.append(slice(start - own, stop - own))
                there.append(slice(start - other, stop - other))
            if all(each.start < each.stop for each in here):
                pieces[theirs.sharding.corner] = rank, theirs, tuple(here), tuple(there)
        for rank, theirs, into, part in pieces.values():
            values = theirs.empty()
            self._read([(rank, theirs.block, values.data_ptr())])
            local[into] = values[part].to(local.device)
        return made


def indivisible(why: str) -> Exception:
    return refusal(
        f"the state cannot be divided among another number of ranks, since {why}; set min_ranks to "
        "the number of ranks, and restart from a checkpoint"
    )
