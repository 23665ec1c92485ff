"""Tensors over the library's memory."""

import ctypes

import torch

from fusecomm import _binding

# One type for all sizes, since ctypes would keep one for each.
_AnyBytes = ctypes.c_byte * (1 << 48)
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


def location(device: torch.device) -> dict[str, int]:
    """The options that say where memory is: on a GPU, with the stream that is current now."""
    if device.type == "cpu":
        return {}
    if device.type != "cuda":
        raise ValueError(f"the model is on {device}; only cpu and cuda work")
    return {"memory": _binding.DEVICE, "stream": torch.cuda.current_stream(device).cuda_stream}


class _DeviceBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def tensor_at(
    address: int | None, count: int, dtype: torch.dtype, device: torch.device, owner: object
) -> torch.Tensor:
    """A flat tensor that keeps `owner` alive."""
    if not address or count == 0:
        return torch.empty(0, dtype=dtype, device=device)
    size = count * dtype.itemsize
    if device.type == "cuda":
        return torch.as_tensor(_DeviceBytes(address, size, owner), device=device).view(dtype)
    array = _AnyBytes.from_address(address)
    array.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(array, dtype=dtype, count=count)
