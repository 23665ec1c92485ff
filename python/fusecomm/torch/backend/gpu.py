"""PyTorch's GPU runtime, as far as the library needs it."""

from typing import Any

import torch

from fusecomm import _C

TYPE = "cuda"
IS_BUILT: bool = torch.backends.cuda.is_built()
runtime: Any = torch.cuda


def ordinal_of(device: torch.device) -> int | None:
    """None for the CPU."""
    if device.type not in ("cpu", TYPE):
        raise ValueError(f"the model is on {device}; only cpu and cuda work")
    return None if device.type == "cpu" else device.index


def stream_of(device: torch.device) -> int | None:
    """The current cudaStream_t; None for the CPU."""
    return None if device.type == "cpu" else int(runtime.current_stream(device).cuda_stream)


def check(device: torch.device | None) -> None:
    """Waits for the current stream, and raises if a communicator has failed with work there."""
    if device is not None and device.type != "cpu":
        runtime.current_stream(device).synchronize()
        _C.gpu_check(device.index)


def drain_current_stream() -> None:
    if runtime.is_initialized():
        runtime.current_stream().synchronize()
