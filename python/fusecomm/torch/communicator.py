"""Communicators of the library's own, made from a process group of any backend."""

import ctypes
import io
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch
import torch.distributed as dist

from fusecomm import _abi, _binding


class Communicator:
    """A group of ranks. Making one is collective."""

    def __init__(self, pointer: c_void_p, owner: object) -> None:
        self._as_parameter_ = pointer
        self._owner = owner
        self.rank: int = _abi.api.fusecomm_comm_rank(pointer)
        self.size: int = _abi.api.fusecomm_comm_size(pointer)

    @staticmethod
    def of(
        group: "Group" = None, device: torch.device | None = None, sharp: int = 0
    ) -> "Communicator":
        """A new one with the ranks of `group`, by default the world, and with its timeout."""
        on_gpu = device is not None and device.type == "cuda"
        gpu = {"gpu": device.index + 1, "sharp": sharp} if device and on_gpu else {}
        if isinstance(group, Communicator):
            pointer = _abi.get(
                "comm_split", group, 0, group.rank, byref(_binding.CommOptions(**gpu))
            )
        else:
            pointer = _create_through_store(
                group or dist.distributed_c10d._get_default_group(), gpu
            )
        return Communicator(pointer, _abi.Handle("comm", pointer))

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Gives every rank the values of rank 0, through host memory."""
        small = [tensor for tensor in tensors if tensor.nbytes < 1 << 20]
        batches = [small] + [[tensor] for tensor in tensors if tensor.nbytes >= 1 << 20]
        for batch in filter(None, batches):
            parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in batch]
            flat = torch.cat(parts).cpu()
            data = c_void_p(flat.data_ptr())
            _abi.call("broadcast", self, data, data, flat.numel(), _binding.UINT8, 0, None, None)
            if self.rank == 0:
                continue
            for tensor, part in zip(batch, flat.split([len(part) for part in parts]), strict=True):
                tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which may hold tensors and plain Python types."""
        file = io.BytesIO()
        torch.save(value, file)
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


Group = dist.ProcessGroup | Communicator | None


def _create_through_store(group: dist.ProcessGroup, options: dict[str, int]) -> c_void_p:
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not a member of the group")
    store = dist.PrefixStore(
        "fusecomm-python", dist.distributed_c10d._get_process_group_store(group)
    )
    failures: list[BaseException] = []

    def set_value(_: int, key: bytes, value: int, size: int) -> int:
        try:
            store.set(key.decode(), ctypes.string_at(value, size))  # type: ignore[arg-type]
            return 0
        except BaseException as failure:
            failures.append(failure)
            return _binding.STORE_FAILED

    def get_value(_: int, key: bytes, value: int, capacity: int) -> int:
        try:
            if not store.check([key.decode()]):
                return _binding.STORE_MISSING
            found = store.get(key.decode())
            if len(found) <= capacity:
                ctypes.memmove(value, found, len(found))
            return len(found)
        except BaseException as failure:
            failures.append(failure)
            return _binding.STORE_FAILED

    callbacks = _binding.Store(set=_binding.StoreSet(set_value), get=_binding.StoreGet(get_value))
    backend: Any = group._get_backend(group._device_types[0])
    timeout = backend.options._timeout.total_seconds() if hasattr(backend, "options") else 0
    given = _binding.CommOptions(
        rank=group.rank(),
        world_size=group.size(),
        store=ctypes.addressof(callbacks),
        timeout_seconds=timeout,
        **options,
    )
    try:
        return _abi.get("comm_create", byref(given))
    except _abi.Error:
        if failures:
            raise failures[0] from None
        raise


class Grid:
    """This rank's tensor-, data- and pipeline-parallel groups, as in Megatron-LM. Collective."""

    def __init__(
        self, group: Group = None, *, tp: int = 1, pp: int = 1, order: str = "tp-dp-pp"
    ) -> None:
        world = Communicator.of(group)
        # DataParallel asks for SHARP itself, when it knows that the model is on a GPU.
        options = _binding.GridOptions(
            tp=tp, pp=pp, order=order.encode(), sharp=_abi.sharp_mode("off")
        )
        grid = _abi.Handle("grid", _abi.get("grid_create", world, byref(options)), world)
        self.tp, self.dp, self.pp = (
            Communicator(c_void_p(_abi.api.fusecomm_grid_comm(grid, axis)), grid)
            for axis in range(3)
        )
