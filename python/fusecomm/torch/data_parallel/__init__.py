"""Data parallelism: the wrapper, its reducer and buckets, and uneven inputs."""

from fusecomm.torch.data_parallel.wrapper import DataParallel

__all__ = ["DataParallel"]
