"""Tensors over the library's memory."""

import ctypes
import zlib

import torch

from fusecomm._C import DType
from fusecomm.torch.backend import extension

# One type for all sizes, since ctypes would keep one for each.
_AnyBytes = ctypes.c_byte * (1 << 48)
HALVES = (torch.float16, torch.bfloat16)
_DTYPES = {
    torch.float32: DType.FLOAT32,
    torch.float64: DType.FLOAT64,
    torch.float16: DType.FLOAT16,
    torch.bfloat16: DType.BFLOAT16,
}


def abi_dtype(dtype: torch.dtype) -> DType:
    """For a complex dtype, that of its parts."""
    if dtype.to_real() not in _DTYPES:
        raise TypeError(f"gradients of {dtype} cannot be reduced")
    return _DTYPES[dtype.to_real()]


def abi_count(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def tensor_at(
    address: int, count: int, dtype: torch.dtype, device: torch.device, owner: object
) -> torch.Tensor:
    """A flat tensor, on a storage of its own, that keeps `owner` alive."""
    if not address or count == 0:
        return torch.empty(0, dtype=dtype, device=device)
    data: torch.Tensor = extension.load().bytes_at(address, count * dtype.itemsize, device, owner)
    return data.view(dtype)


def checksum(tensor: torch.Tensor | None) -> int:
    if tensor is None:
        return -1
    dense = tensor.detach().to_dense().contiguous().cpu()
    return zlib.crc32(memoryview(_AnyBytes.from_address(dense.data_ptr()))[: dense.nbytes])
