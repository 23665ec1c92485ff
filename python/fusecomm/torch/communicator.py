"""Communicators of the library's own, made from a process group of any backend."""

import ctypes
import importlib
import io
from array import array
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from fusecomm import _abi, _binding, _log
from fusecomm._inspection import Inspectable
from fusecomm.torch import _extension, _gpu
from fusecomm.torch._errors import Error
from fusecomm.torch._memory import abi_count, abi_dtype, checksum

_LARGE_BYTES = 1 << 20


def await_request(request: c_void_p, device: torch.device) -> None:
    """Releases it. On a GPU it is the current stream that waits."""
    if device.type == "cpu":
        return _abi.call("wait", request)
    try:
        _abi.call("stream_wait", request, _gpu.stream_of(device))
    finally:
        _abi.api.fusecomm_request_release(request)


def serialised(value: object) -> io.BytesIO:
    """With its tensors on the CPU. The file's position is its end."""
    torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, value), file := io.BytesIO())
    return file


def process_group_of(group: "Group") -> dist.ProcessGroup | None:
    """None for a communicator."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'the mesh has {group.ndim} dimensions; give one, as in mesh["dp"]')
        return group.get_group()
    if isinstance(group, Communicator):
        return None
    return group or dist.distributed_c10d._get_default_group()


class Communicator(Inspectable):
    """A group of ranks. Making one is collective."""

    def __init__(self, pointer: c_void_p, owner: object) -> None:
        self._as_parameter_ = pointer
        self._owner = owner
        self._device: torch.device | None = None
        self._process_group: dist.ProcessGroup | None = None
        self._timeout = 0.0  # In seconds, if it is known.
        self.rank: int = _abi.api.fusecomm_comm_rank(pointer)
        self.size: int = _abi.api.fusecomm_comm_size(pointer)

    @staticmethod
    def of(
        group: "Group" = None, device: torch.device | None = None, sharp: int = 0
    ) -> "Communicator":
        """A new one with the ranks of `group`, by default the world, and with its timeout."""
        gpu = {"gpu": device.index + 1, "sharp": sharp} if device and _gpu.location(device) else {}
        process_group = process_group_of(group)
        if process_group is None:
            assert isinstance(group, Communicator)
            options = _binding.CommOptions(**gpu)
            pointer = _abi.get("comm_split", group, 0, group.rank, byref(options))
        else:
            pointer = _create_through_store(process_group, gpu)
        made = Communicator(pointer, _abi.Handle("comm", pointer))
        made._device, made._process_group = device, process_group
        made._timeout = _timeout_of(process_group) if process_group else 0
        return made

    def _run(self, name: str, tensor: torch.Tensor, label: str, *arguments: int) -> None:
        """In place, on a contiguous tensor."""
        options = _binding.CallOptions(label=label.encode(), **_gpu.location(tensor.device))
        data = tensor.data_ptr()
        request = _abi.get(name, self, data, data, *arguments, byref(options))
        await_request(request, tensor.device)

    def _sum(self, tensor: torch.Tensor, label: str) -> None:
        self._run(
            "all_reduce", tensor, label, abi_count(tensor), abi_dtype(tensor.dtype), _binding.SUM
        )

    def _total(self, value: float, label: str) -> float:
        total = torch.tensor(value, dtype=torch.float64, device="cpu")
        self._sum(total, label)
        return total.item()

    def _maximum(self, values: Iterable[int], label: str) -> list[int]:
        numbers = array("q", values)
        data, count = numbers.buffer_info()
        options = byref(_binding.CallOptions(label=label.encode()))
        _abi.call(
            "all_reduce", self, data, data, count, _binding.INT64, _binding.MAX, options, None
        )
        return numbers.tolist()

    def _differing(self, tensors: Iterable[torch.Tensor | None]) -> list[bool]:
        """For each tensor, whether any rank's has other bits."""
        sums = [checksum(tensor) for tensor in tensors]
        bounds = self._maximum(sums + [-each for each in sums], "comparing tensors")
        return [most != -least for most, least in zip(bounds, bounds[len(sums) :], strict=False)]

    def _require_all(self, what: str, seconds: float = 60) -> None:
        """Ranks that are at something else, here or in the process group, end the wait at once."""
        comms: list[Any] = [self]
        if (group := self._process_group) is not None:
            backend = group._get_backend(group._device_types[0])
            comms += [c_void_p(backend.communicator)] if hasattr(backend, "communicator") else []
        options = byref(_binding.CallOptions(label=what.encode(), timeout_seconds=seconds))
        requests = (c_void_p * len(comms))(*(_abi.get("barrier", each, options) for each in comms))
        try:
            for _ in comms:
                _abi.call("wait_any", requests, len(comms), byref(c_size_t()))
        except _abi.Error as error:
            message = f"{what} is collective, so all ranks must come to it: {error}"
            for comm, request in zip(comms, requests, strict=True):
                _abi.api.fusecomm_comm_abort(comm, message.encode())
                _abi.api.fusecomm_request_release(request)
            raise Error(message, error.status) from None

    def broadcast(self, tensors: list[torch.Tensor], root: int = 0) -> None:
        """Gives every rank the values of `root`."""
        batches: dict[object, list[torch.Tensor]] = {}
        for number, tensor in enumerate(tensors):
            kind = number if tensor.nbytes >= _LARGE_BYTES else (tensor.device, tensor.dtype)
            batches.setdefault(kind, []).append(tensor.data)
        for batch in batches.values():
            flat = torch._C._nn.flatten_dense_tensors(batch)
            flat = flat if flat.device == self._device else flat.cpu()
            self._run("broadcast", flat, "broadcasting tensors", flat.nbytes, _binding.UINT8, root)
            if self.rank != root and flat.data_ptr() != batch[0].data_ptr():
                torch._foreach_copy_(batch, torch._C._nn.unflatten_dense_tensors(flat, batch))

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which may hold tensors and plain Python types."""
        file = serialised(value)
        sizes = (c_size_t * self.size)()
        _abi.call(
            "all_gather", self, byref(c_size_t(file.tell())), sizes, 1, _binding.INT64, None, None
        )
        gathered = ctypes.create_string_buffer(sum(sizes))
        _abi.call("all_gatherv", self, file.getvalue(), gathered, sizes, _binding.UINT8, None, None)
        everything = io.BytesIO(gathered)
        return [
            torch.load(io.BytesIO(everything.read(size)), "cpu", weights_only=True)
            for size in sizes
        ]


Group = dist.ProcessGroup | DeviceMesh | Communicator | None


def _timeout_of(group: dist.ProcessGroup) -> float:
    backend: Any = group._get_backend(group._device_types[0])
    return backend.options._timeout.total_seconds() if hasattr(backend, "options") else 0


def _create_through_store(group: dist.ProcessGroup, options: dict[str, int]) -> c_void_p:
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not a member of the group")
    store = dist.PrefixStore(
        "fusecomm-python", dist.distributed_c10d._get_process_group_store(group)
    )
    given = _binding.CommOptions(
        rank=group.rank(),
        world_size=group.size(),
        timeout_seconds=_timeout_of(group),
        **options,
        **_log.options(),
    )
    status, pointer = _extension.load().create_communicator(store, ctypes.addressof(given))
    _abi.check(status)
    return c_void_p(pointer)


def __getattr__(name: str) -> Any:
    if name == "Grid":  # Programs import it from here too.
        return importlib.import_module("fusecomm.torch.grid").Grid
    raise AttributeError(name)
