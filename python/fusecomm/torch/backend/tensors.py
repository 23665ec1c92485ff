"""Tensors over the library's memory."""

import torch

from fusecomm import _C
from fusecomm._C import DType
from fusecomm.torch.backend import extension

_PRIME = (1 << 61) - 1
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
    """From 0 to 2^61, or -1 for None."""
    if tensor is None:
        return -1
    dense = tensor.detach().to_dense().contiguous().cpu()
    return _C.checksum(dense.data_ptr(), dense.nbytes) % _PRIME


def quick_checksums(tensors: list[torch.Tensor]) -> list[int]:
    """On a GPU, the sums of their words, so that nothing is copied and the host waits once."""
    if all(each.is_cpu for each in tensors):
        return list(map(checksum, tensors))
    words = (
        each.detach().reshape(-1).view(torch.int16 if each.itemsize == 2 else torch.int32)
        for each in tensors
    )
    return torch.stack([each.sum(dtype=each.dtype).long() for each in words]).tolist()


def plain_tensors_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold its values: for a wrapper, such as a quantised weight, the tensors inside."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        flatten = getattr(tensor, "__tensor_flatten__", None)
        names = flatten()[0] if flatten else [*vars(tensor), *getattr(tensor, "__slots__", ())]
        inner = (getattr(tensor, name, None) for name in names)
        found = [part for each in inner if torch.is_tensor(each) for part in plain_tensors_in(each)]
        if found:
            return found
    return [tensor.data.as_subclass(torch.Tensor)]
