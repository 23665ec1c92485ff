"""The private parts of accelerate, transformers and Lightning."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from fusecomm.torch._compat.lookup import once_imported, unless_renamed


def around_the_trainers_saving(
    context: Callable[[Any], contextlib.AbstractContextManager[None]],
) -> None:
    """All ranks of a transformers Trainer come to that method, but only one asks for the state."""

    @unless_renamed()
    def patch() -> None:
        trainer = sys.modules["transformers.trainer"].Trainer
        save = trainer._save_optimizer_and_scheduler

        @functools.wraps(save)
        def saving(self: Any, *arguments: Any, **keywords: Any) -> Any:
            with context(self.optimizer):
                return save(self, *arguments, **keywords)

        trainer._save_optimizer_and_scheduler = saving

    once_imported("transformers.trainer", patch)


def optimizers_of(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def let_accelerate_take_our_name(state_type: Any) -> None:
    """On CPUs, its PartialState refuses all backends but Gloo and MPI."""
    with unless_renamed():
        choose = state_type._prepare_backend

        @functools.wraps(choose)
        def keeping_our_name(
            state: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
        ) -> Any:
            chosen, kind = choose(state, cpu, sagemaker_dp, backend)
            return "fusecomm" if backend == "fusecomm" and chosen == "gloo" else chosen, kind

        state_type._prepare_backend = keeping_our_name


def let_trainer_resume_from_state_alone(trainer: Any, folder: str) -> None:
    """The checkpoint in `folder` has no weights, optimizer or random generators."""

    def unless_ours(load: Any, path: str | None, *rest: Any) -> Any:
        return None if path == folder else load(path, *rest)

    for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state"):
        setattr(trainer, name, functools.partial(unless_ours, getattr(trainer, name)))


def reset_lightning_trainer(trainer: Any) -> None:
    """After an exception, so that it can fit again, with loaders for another number of ranks."""
    trainer._teardown()
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop.teardown()
        loop._combined_loader = None
    trainer.training, trainer.should_stop = True, False


def lightning_checkpoint(trainer: Any) -> dict[str, Any]:
    """Collective. What save_checkpoint() would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)  # type: ignore[no-any-return]


def forget_accelerators() -> None:
    """accelerate keeps the rank and the size of a process group that is destroyed."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
