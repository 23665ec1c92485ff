"""fusecomm for PyTorch. Importing this registers the torch.distributed backend "fusecomm".

Each subpackage has one job, and imports only those below it:

    recovery        going on when ranks die
    pipeline        stages, their messages, and split backward passes
    optim           the sharded optimizer, its checkpoints, and clipping
    data_parallel   the wrapper, its reducer and buckets, and uneven inputs
    backend         the c10d backend, and communicators for tensors

All but the backend are loaded when one of their names is first used.
"""

import importlib
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("torch") is None:
    raise ImportError("fusecomm.torch needs PyTorch: pip install torch")

# First, since it may import this package's modules through an entry point.
import torch  # noqa: F401

# isort: split
from _fusecomm_autoload import replace_gloo_if_asked
from fusecomm.torch import _checkpoint, backend  # noqa: F401
from fusecomm.torch.backend import Options
from fusecomm.torch.backend.grid import Grid
from fusecomm.torch.backend.inspection import inspect

if TYPE_CHECKING:
    from fusecomm.torch._training import *  # noqa: F403

__all__ = [  # noqa: F405
    "Batches",
    "DataParallel",
    "Grid",
    "Options",
    "Pipeline",
    "ShardedOptimizer",
    "inspect",
    "parts_of",
    "relay_loss",
    "restartable",
    "split_layers",
    "steps",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("fusecomm.torch._training"), name)
    raise AttributeError(f"module 'fusecomm.torch' has no attribute {name!r}")


backend.register()
replace_gloo_if_asked()  # For TORCH_DEVICE_BACKEND_AUTOLOAD=0.
if os.environ.get("FUSECOMM_JOIN"):
    importlib.import_module("fusecomm.torch.recovery.newcomer").prepare()
