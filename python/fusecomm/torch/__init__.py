"""fusecomm for PyTorch. Importing this registers the torch.distributed backend "fusecomm"."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("fusecomm.torch needs PyTorch: pip install torch")

from fusecomm.torch import _step_guard, _survival, backend
from fusecomm.torch.backend import Options
from fusecomm.torch.communicator import Communicator
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.grid import Grid
from fusecomm.torch.inspection import inspect
from fusecomm.torch.layers import split_layers
from fusecomm.torch.optimizer import ShardedOptimizer
from fusecomm.torch.pipeline import Pipeline, parts_of, relay_loss

__all__ = [
    "Communicator",
    "DataParallel",
    "Grid",
    "Options",
    "Pipeline",
    "ShardedOptimizer",
    "inspect",
    "parts_of",
    "relay_loss",
    "split_layers",
]

backend.register()
if _survival.is_joiner():
    _survival.isolate_joiner()
    _step_guard.install()
