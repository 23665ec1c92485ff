"""Tensors over the library's memory."""

import ctypes
import zlib

import torch

from fusecomm import _binding
from fusecomm.torch import _extension

# One type for all sizes, since ctypes would keep one for each.
_AnyBytes = ctypes.c_byte * (1 << 48)
HALVES = (torch.float16, torch.bfloat16)
_DTYPES = {
    torch.float32: _binding.FLOAT32,
    torch.float64: _binding.FLOAT64,
    torch.float16: _binding.FLOAT16,
    torch.bfloat16: _binding.BFLOAT16,
}


def abi_dtype(dtype: torch.dtype) -> int:
    """For a complex dtype, that of its parts."""
    if dtype.to_real() not in _DTYPES:
        raise TypeError(f"gradients of {dtype} cannot be reduced")
    return _DTYPES[dtype.to_real()]


def abi_count(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def tensor_at(
    address: int | None, count: int, dtype: torch.dtype, device: torch.device, owner: object
) -> torch.Tensor:
    """A flat tensor, on a storage of its own, that keeps `owner` alive."""
    if not address or count == 0:
        return torch.empty(0, dtype=dtype, device=device)
    data: torch.Tensor = _extension.load().bytes_at(address, count * dtype.itemsize, device, owner)
    return data.view(dtype)


def alias_count(tensor: torch.Tensor) -> int:
    """How many other tensors share its storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2


def checksum(tensor: torch.Tensor | None) -> int:
    if tensor is None:
        return -1
    dense = tensor.detach().to_dense().contiguous().cpu()
    return zlib.crc32(memoryview(_AnyBytes.from_address(dense.data_ptr()))[: dense.nbytes])


class Place:
    """Where a gradient or a parameter lies in the library's memory."""

    def __init__(
        self, address: int | None, like: torch.Tensor, device: torch.device, owner: object
    ) -> None:
        self._address, self._like, self._device, self._owner = address or 0, like, device, owner
        self._strides = like.stride()
        self._map()

    def _map(self) -> None:
        like = self._like
        with torch.inference_mode(False):
            flat = tensor_at(self._address, like.numel(), like.dtype, self._device, self._owner)
            # Detached, because PyTorch's own zero_grad refuses gradients that are views.
            self.tensor = flat.as_strided(like.shape, self._strides).data

    def holds(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.layout == torch.strided
            and tensor.data_ptr() == self._address
            and tensor.stride() == self._strides
        )

    def vacate(self) -> None:
        """Before it is overwritten: tensors that the user has kept move out, with their values."""
        if alias_count(self.tensor) > 0:
            _extension.load().move_to_own_memory(self.tensor)
            self._map()
