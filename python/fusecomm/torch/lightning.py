"""For Lightning: Trainer(strategy=FusecommStrategy())."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy

from fusecomm.torch import DataParallel
from fusecomm.torch.data_parallel.checkpointing import consolidated


class FusecommStrategy(DDPStrategy):
    """DDPStrategy with the fusecomm backend and DataParallel, which gets the other keywords."""

    def __init__(self, *, process_group_backend: str = "fusecomm", **keywords: Any) -> None:
        if keywords.get("ddp_comm_hook") is not None:
            raise ValueError("DataParallel has no comm hooks; use wire_dtype")
        keywords.pop("find_unused_parameters", None)  # It always does.
        super().__init__(process_group_backend=process_group_backend, **keywords)

    def _setup_model(self, model: torch.nn.Module) -> DataParallel:
        return DataParallel(model, **self._ddp_kwargs)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """All ranks come here, but only the first one's result is saved."""
        with consolidated(optimizer):
            return super().optimizer_state(optimizer)

    def _register_ddp_hooks(self) -> None:
        pass

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        """In manual optimization, backward comes before the wrapper sees an output."""
        module = self.lightning_module
        if isinstance(self.model, DataParallel) and module and not module.automatic_optimization:
            self.model.prepare_for_forward()
            self.model.prepare_for_backward(closure_loss)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        pass
