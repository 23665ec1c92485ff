"""Where new communicators come from: PyTorch's store, unless a layer above offers another way."""

from typing import Protocol

from fusecomm import _C


class Origin(Protocol):
    @property
    def has_changed_size(self) -> bool: ...

    def create_group(
        self, ranks: list[int], timeout: float, gpu: int | None, sharp: _C.Sharp, reproducible: bool
    ) -> _C.Comm:
        """Collective among `ranks`, which are those of the default process group."""


current: Origin | None = None
