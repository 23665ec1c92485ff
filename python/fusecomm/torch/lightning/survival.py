"""Lightning's own checkpoints, committed to memory, and a fit() that resumes from them."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.states import TrainerFn

from fusecomm.torch import _compat
from fusecomm.torch.recovery import restart
from fusecomm.torch.recovery.calls import never

IN_MEMORY = "fusecomm's last commit"
_PATH_ARGUMENT = 4  # Of the function that fit() launches.


class _Commits(Callback):
    """It comes last, so that a step's own checkpoint has been written before its commit."""

    def __init__(self, run: restart.Run, commit_every: int | None) -> None:
        self._run, self._commit_every = run, commit_every

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        loop = self._run.loop
        loop.enter(never, 0, self._commit_every)
        loop.state.replace([_Checkpoint(trainer)])
        loop.step = trainer.global_step
        loop.check()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loop = self._run.loop
        if trainer.global_step != loop.step:  # A checkpoint has no accumulated gradients.
            loop.step = trainer.global_step
            loop.check()


class _Checkpoint:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return _compat.lightning_checkpoint(self._trainer)

    def load_state_dict(self, _: dict[str, Any]) -> None:
        raise RuntimeError("the last commit is of Lightning's fit(), and not of steps()")


class SurvivingLauncher(_Launcher):
    def __init__(
        self, inner: _Launcher, min_ranks: int | None, wait_seconds: float, commit_every: int | None
    ) -> None:
        self._inner, self._commit_every = inner, commit_every
        self._min_ranks, self._wait_seconds = min_ranks, wait_seconds
        self._checkpoint: dict[str, Any] = {}

    @property
    def is_interactive_compatible(self) -> bool:
        return self._inner.is_interactive_compatible

    def kill(self, signum: Any) -> None:
        self._inner.kill(signum)

    def take_checkpoint(self) -> dict[str, Any]:
        checkpoint, self._checkpoint = self._checkpoint, {}
        return checkpoint

    def launch(
        self, function: Callable[..., Any], *arguments: Any, trainer: Any = None, **keywords: Any
    ) -> Any:
        def body(*arguments: Any) -> Any:
            if trainer.state.fn != TrainerFn.FITTING:
                return function(*arguments, **keywords)
            if restart.current is not None:
                return self._fit(restart.current, trainer, function, arguments)
            return self._fit_until_done(trainer, function, arguments)

        # It would compare the job's size with the Trainer's devices.
        if restart.current is not None and restart.current.has_restarted:
            return body(*arguments)
        return self._inner.launch(body, *arguments, trainer=trainer)

    def _fit(
        self,
        run: restart.Run,
        trainer: Any,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> Any:
        if (reader := run.read_commit()) is not None:
            call, step, _ = reader.header
            if call.matches(run.loop.next_call(never)):  # Otherwise this fit() is done anew.
                self._checkpoint = reader.state(1, rank=0)  # As all ranks read rank 0's file.
                arguments = (
                    *arguments[:_PATH_ARGUMENT],
                    IN_MEMORY,
                    *arguments[_PATH_ARGUMENT + 1 :],
                )
            reader.finish()
            run.note_rolled_back(step if self._checkpoint else 0)
        trainer.callbacks.append(commits := _Commits(run, self._commit_every))
        try:
            return function(*arguments)
        finally:
            trainer.callbacks.remove(commits)

    def _fit_until_done(
        self, trainer: Any, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        """The Trainer and the model are used again, so they are put back as they were."""
        run = restart.Run("Trainer.fit", self._min_ranks, self._wait_seconds)
        modes = {module: module.training for module in arguments[0].modules()}
        # What they note of their last file is in no checkpoint, and decides their collectives.
        savers = [(vars(each), dict(vars(each))) for each in trainer.checkpoint_callbacks]
        has_begun = False

        def attempt() -> Any:
            nonlocal has_begun
            if has_begun:
                _compat.reset_lightning_trainer(trainer)
                arguments[0].zero_grad()
                for attributes, at_first in savers:
                    attributes.update(at_first)
                for module, is_training in modes.items():
                    module.training = is_training
                    if any(
                        kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__
                    ):
                        module.reset()
            has_begun = True
            return self._fit(run, trainer, function, arguments)

        return run.call(attempt)
