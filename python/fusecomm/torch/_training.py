"""The public names of the training layer."""

from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer
from fusecomm.torch.pipeline.layers import split_layers
from fusecomm.torch.pipeline.pipeline import Pipeline, parts_of, relay_loss
from fusecomm.torch.recovery.batches import Batches
from fusecomm.torch.recovery.in_place import recovery_of
from fusecomm.torch.recovery.restart import restartable, steps

__all__ = [
    "Batches",
    "DataParallel",
    "Pipeline",
    "ShardedOptimizer",
    "parts_of",
    "relay_loss",
    "restartable",
    "split_layers",
    "steps",
]

DataParallel.recovery_type = recovery_of
