"""PyTorch's GPU: CUDA, or a PrivateUse1 device whose module says that it `runs_on_cuda`."""

from typing import Any

import torch

from fusecomm import _binding

_private = torch._C._get_privateuse1_backend_name()
TYPE: str = _private if hasattr(getattr(torch, _private, None), "runs_on_cuda") else "cuda"
IS_BUILT: bool = TYPE != "cuda" or torch.backends.cuda.is_built()
runtime: Any = getattr(torch, TYPE)


def stream_of(device: torch.device) -> int:
    """The current cudaStream_t; for the CPU, 0."""
    return 0 if device.type == "cpu" else int(runtime.current_stream(device).cuda_stream)


def location(device: torch.device) -> dict[str, int]:
    """The options that say where memory is: on a GPU, with the stream that is current now."""
    if device.type == "cpu":
        return {}
    if device.type != TYPE:
        raise ValueError(f"the model is on {device}; only cpu and cuda work")
    return {"memory": _binding.DEVICE, "stream": stream_of(device)}


def drain_current_stream() -> None:
    if runtime.is_initialized():
        runtime.current_stream().synchronize()
