"""The public names of the training layer."""

from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer
from fusecomm.torch.pipeline.layers import split_layers
from fusecomm.torch.pipeline.pipeline import Pipeline, parts_of, relay_loss
from fusecomm.torch.recovery.survival import Survival

__all__ = ["DataParallel", "Pipeline", "ShardedOptimizer", "parts_of", "relay_loss", "split_layers"]

DataParallel.recovery_type = Survival
