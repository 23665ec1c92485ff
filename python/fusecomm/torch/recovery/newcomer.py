"""A process that was started to join a running job."""

import os
from typing import Any

import torch

from fusecomm.torch.backend import step_hooks
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.data_parallel.reducer import reducers


def is_newcomer() -> bool:
    return bool(os.environ.get("FUSECOMM_JOIN"))


def _refuse_training_alone(_: torch.optim.Optimizer, loss: Any) -> Any:
    if all(getattr(each.recovery, "is_outside", True) for each in reducers):
        raise refusal(
            "this process was started to join a running job, and would train alone; that needs "
            "DataParallel(survive=True) and its steps()"
        )
    return loss


def isolate() -> None:
    """The job's store may have died with rank 0, so init_process_group() gets a world of one."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    step_hooks.add(_refuse_training_alone)
