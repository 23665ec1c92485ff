"""For Lightning: Trainer(strategy=FusecommStrategy())."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from fusecomm.torch import DataParallel
from fusecomm.torch.data_parallel.checkpointing import consolidated
from fusecomm.torch.lightning.survival import IN_MEMORY, SurvivingLauncher
from fusecomm.torch.recovery import restart


class FusecommStrategy(DDPStrategy):
    """Lightning's DDPStrategy, with the fusecomm backend and DataParallel in DDP's place.

    Args:
        process_group_backend: The backend of the process group.
        survive: fit() resumes from memory when a rank dies. Inside a restartable function it does
            so even without this.
        min_ranks: As for fusecomm.torch.restartable().
        wait_seconds: As for fusecomm.torch.restartable().
        commit_every: As for fusecomm.torch.steps().
        **keywords: DDPStrategy's own arguments, and the options of DataParallel.
    """

    def __init__(
        self,
        *,
        process_group_backend: str = "fusecomm",
        survive: bool = False,
        min_ranks: int | None = None,
        wait_seconds: float = 0,
        commit_every: int | None = None,
        **keywords: Any,
    ) -> None:
        if keywords.get("ddp_comm_hook") is not None:
            raise ValueError("DataParallel has no comm hooks; use wire_dtype")
        keywords.pop("find_unused_parameters", None)  # It always does.
        super().__init__(process_group_backend=process_group_backend, **keywords)
        self._survives = survive or restart.current is not None
        self._survival = min_ranks, wait_seconds, commit_every

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._survives and self._launcher is not None:
            self._launcher = SurvivingLauncher(self._launcher, *self._survival)

    def load_checkpoint(self, checkpoint_path: Any, *rest: Any, **named: Any) -> dict[str, Any]:
        if isinstance(self._launcher, SurvivingLauncher) and checkpoint_path == IN_MEMORY:
            return self._launcher.take_checkpoint()
        return super().load_checkpoint(checkpoint_path, *rest, **named)

    # The launcher's numbers are out of date once the job has lost or gained a rank.

    @property
    def global_rank(self) -> int:
        return dist.get_rank() if self._survives and dist.is_initialized() else super().global_rank

    @property
    def world_size(self) -> int:
        return (
            dist.get_world_size()
            if self._survives and dist.is_initialized()
            else super().world_size
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_distributed(self) -> None:
        super().setup_distributed()
        self.set_world_ranks()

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
