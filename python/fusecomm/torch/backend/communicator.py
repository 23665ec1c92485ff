"""Communicators of the library's own for tensors, made from a process group of any backend."""

import io
import sys
from array import array
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fusecomm import _C
from fusecomm.inspection import Inspectable
from fusecomm.torch import _compat
from fusecomm.torch.backend import create_comm, gpu
from fusecomm.torch.backend.errors import Error
from fusecomm.torch.backend.tensors import abi_count, abi_dtype, checksum, plain_tensors_in

_LARGE_BYTES = 1 << 20


def await_request(request: _C.Request | None, device: torch.device) -> None:
    """On a GPU it is the current stream that waits."""
    if request is not None:
        stream = gpu.stream_of(device)
        request.wait() if stream is None else request.stream_wait(stream)


def serialised(value: object) -> io.BytesIO:
    """With its tensors on the CPU. The file's position is its end."""
    torch.save(_compat.tree_map_only(torch.Tensor, torch.Tensor.cpu, value), file := io.BytesIO())
    return file


def deserialised(data: bytes | memoryview) -> Any:
    """It runs no code. Beside what PyTorch allows, it takes NumPy's numbers and arrays."""
    allowed: list[Any] = []
    if (np := sys.modules.get("numpy")) is not None:
        allowed += [
            np.ndarray,
            np.dtype,
            np.float64(0).__reduce__()[0],
            np.empty(0).__reduce__()[0],
        ]
        allowed += {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    known = torch.serialization.get_safe_globals()  # Leaving the context would remove these too.
    with torch.serialization.safe_globals([each for each in allowed if each not in known]):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def process_group_of(group: "Group") -> dist.ProcessGroup | None:
    """None for a communicator."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'the mesh has {group.ndim} dimensions; give one, as in mesh["dp"]')
        return group.get_group()
    if isinstance(group, TensorCommunicator):
        return None
    if (group := group or dist.group.WORLD) is None:
        raise ValueError("there is no default process group; call init_process_group() first")
    return group


def native_of(group: dist.ProcessGroup) -> _C.Comm | None:
    """That of its backend, if this is ours. Do not keep it, since the group may be destroyed."""
    ours = (each for each in _compat.backends_of(group) if hasattr(each, "communicator"))
    return next((_C.Comm.borrow(each.communicator, each) for each in ours), None)


class TensorCommunicator(Inspectable):
    """A group of ranks. All its calls are collective."""

    def __init__(self, native: _C.Comm, device: torch.device | None = None) -> None:
        self.native, self.rank, self.size, self.device = native, native.rank, native.size, device
        self.process_group: dist.ProcessGroup | None = None
        self.timeout = 0.0  # In seconds, if it is known.

    @staticmethod
    def of(
        group: "Group" = None,
        device: torch.device | None = None,
        sharp: _C.Sharp = _C.Sharp.DEFAULT,
    ) -> "TensorCommunicator":
        """A new one with the ranks of `group`, by default the world, and with its timeout."""
        ordinal = gpu.ordinal_of(device) if device else None
        sharp = _C.Sharp.DEFAULT if ordinal is None else sharp
        if isinstance(group, TensorCommunicator):
            native = group.native.split(0, group.rank, ordinal, sharp)
            assert native is not None
            return TensorCommunicator(native, device)
        ranks = process_group_of(group)
        if not isinstance(ranks, dist.ProcessGroup):
            raise ValueError("this rank is not a member of the group")
        options = getattr(_compat.backends_of(ranks)[0], "options", None)
        timeout = _compat.timeout_of(options).total_seconds() if options else 0
        store = dist.PrefixStore("fusecomm-python", ranks.get_group_store())
        members = _compat.global_ranks_of(ranks)
        native = create_comm(
            store, ranks.rank(), ranks.size(), timeout, ordinal, sharp, False, members
        )
        made = TensorCommunicator(native, device)
        made.process_group, made.timeout = ranks, timeout
        return made

    def sum(self, tensor: torch.Tensor, label: str) -> None:
        """In place, on a contiguous tensor."""
        at, count, dtype = tensor.data_ptr(), abi_count(tensor), abi_dtype(tensor.dtype)
        options = _C.CallOptions(label, gpu.stream_of(tensor.device))
        started = self.native.all_reduce(at, at, count, dtype, _C.Op.SUM, True, options)
        await_request(started, tensor.device)

    def total(self, value: float, label: str) -> float:
        total = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.sum(total, label)
        return total.item()

    def maximum(self, values: Iterable[int], label: str, timeout: float = 0) -> list[int]:
        numbers = array("q", values)
        at, count = numbers.buffer_info()
        options = _C.CallOptions(label, None, timeout)
        self.native.all_reduce(at, at, count, _C.DType.INT64, _C.Op.MAX, False, options)
        return numbers.tolist()

    def differing(self, tensors: Iterable[torch.Tensor | None]) -> list[bool]:
        """For each tensor, whether any rank's has other bits."""
        sums = [checksum(tensor) for tensor in tensors]
        bounds = self.maximum(sums + [-each for each in sums], "comparing tensors")
        return [most != -least for most, least in zip(bounds, bounds[len(sums) :], strict=False)]

    def require_all(self, what: str, seconds: float = 60) -> None:
        """Ranks that are at something else, here or in the process group, end the wait at once."""
        beside = native_of(self.process_group) if self.process_group else None
        comms = [self.native, beside] if beside else [self.native]
        started = [each.barrier(True, _C.CallOptions(what, None, seconds)) for each in comms]
        try:
            _C.wait_all([each for each in started if each is not None])
        except Error as error:
            message = f"{what} is collective, so all ranks must come to it: {error}"
            for comm in comms:
                comm.abort(message)
            raise Error(message, error.status) from None

    def broadcast(self, tensors: list[torch.Tensor], root: int = 0) -> None:
        """Gives every rank the values of `root`."""
        batches: dict[object, list[torch.Tensor]] = {}
        for number, tensor in enumerate(
            part for each in tensors for part in plain_tensors_in(each)
        ):
            kind = number if tensor.nbytes >= _LARGE_BYTES else (tensor.device, tensor.dtype)
            batches.setdefault(kind, []).append(tensor)
        for batch in batches.values():
            flat = _compat.flatten(batch)
            flat = flat if flat.device == self.device else flat.cpu()
            at, byte = flat.data_ptr(), _C.DType.UINT8
            options = _C.CallOptions("broadcasting tensors", gpu.stream_of(flat.device))
            started = self.native.broadcast(at, at, flat.nbytes, byte, root, True, options)
            await_request(started, flat.device)
            if self.rank != root and at != batch[0].data_ptr():
                parts = flat.split([each.numel() for each in batch])
                _compat.copy_each(batch, list(map(torch.Tensor.view_as, parts, batch)))

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which may hold tensors and plain Python types."""
        own = torch.frombuffer(serialised(value).getbuffer(), dtype=torch.uint8)
        sizes = self.maximum((len(own) * (self.rank == r) for r in range(self.size)), "sizes")
        gathered = torch.frombuffer(everything := bytearray(sum(sizes)), dtype=torch.uint8)
        self.native.all_gatherv(own.data_ptr(), gathered.data_ptr(), sizes, _C.DType.UINT8)
        file = io.BytesIO(everything)
        return [deserialised(file.read(size)) for size in sizes]


Group = dist.ProcessGroup | DeviceMesh | TensorCommunicator | None
