"""Makes "doublegpu" a device of PyTorch's, with this module as its `torch.cuda`.

Nothing runs on it until something waits.
"""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch

from fusecomm.torch import backend

DOUBLES = os.environ.setdefault("FUSECOMM_CUDA_LIBRARY", "tests/doubles/libgpu_doubles.so")
os.environ["FUSECOMM_NCCL_LIBRARY"] = DOUBLES
if not Path(DOUBLES).exists():
    pytest.skip("the GPU doubles need the CUDA toolkit and nccl.h", allow_module_level=True)

TYPE = "doublegpu"
Event = torch.Event


class Stream(torch.Stream):
    cuda_stream = property(lambda self: self.stream_id)


def current_stream(device=None):
    now = torch.accelerator.current_stream()
    return Stream(now.stream_id, now.device_index, now.device_type)


def stream(chosen):
    return (
        contextlib.nullcontext()
        if chosen is None
        else Stream(chosen.stream_id, chosen.device_index, chosen.device_type)
    )


def is_current_stream_capturing():
    return current_stream().is_capturing()


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    assert torch.device("doublegpu", device) == torch.device("doublegpu:0")


def get_rng_state(device=None):
    """Its kernels draw from the CPU's generator, when they run."""
    synchronize()
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    synchronize()
    torch.set_rng_state(state)


synchronize = torch.accelerator.synchronize
torch.utils.rename_privateuse1_backend("doublegpu")
torch._register_device_module("doublegpu", sys.modules[__name__])
backend.gpu.TYPE, backend.gpu.IS_BUILT, backend.gpu.runtime = TYPE, True, sys.modules[__name__]
backend.register()
_native = backend.extension.load("test_device", Path(__file__).parent / "csrc")
calls, capture = _native.calls, _native.capture
keep_busy, reserved_bytes = _native.keep_busy, _native.reserved_bytes
