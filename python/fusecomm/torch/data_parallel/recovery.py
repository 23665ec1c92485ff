"""All that the training layer knows of recovery."""

from collections.abc import Callable, Iterator
from typing import Any


class Recovery:
    """What a model does when a rank is lost. This one, the default, only lets the error pass."""

    survives = False
    is_step_dropped = False  # A rank was lost in this step, which will be undone.

    def run(self, work: Callable[[], object], *, decides_step: bool = False) -> None:
        """Does work that needs other ranks. With `decides_step`, an optimizer's step may follow."""
        work()

    def steps(
        self, stop: int | Callable[[], bool], *objects: Any, **options: Any
    ) -> Iterator[tuple[int, int, int]]:
        raise ValueError("wrap the model with survive=True")
