"""All that the training layer knows of recovery."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


class Recovery:
    """What a model does when a rank is lost. This one, the default, only lets the error pass."""

    survives = False
    is_step_dropped = False  # A rank was lost in this step, so no weight may change.

    def run(self, work: Callable[[], object], *, decides_step: bool = False) -> None:
        """Does work that needs other ranks. With `decides_step` it is collective, and the step is
        dropped unless all ranks get through it."""
        work()

    def gather(self, work: Callable[[], object], shards: Sequence[torch.Tensor]) -> bool:
        """As run(), for work that sends `shards`, which must outlast a failure. True on success."""
        work()
        return True

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Before it steps on the model's parameters."""

    def steps(
        self, start: int, stop: int, registered: Sequence[Any], min_ranks: int, wait_seconds: float
    ) -> Iterator[tuple[int, int, int]]:
        raise ValueError("wrap the model with survive=True")
