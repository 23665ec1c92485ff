"""For the transformers Trainer: trainer.add_callback(SurvivalCallback(trainer))."""

import functools
import os
import tempfile
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

import fusecomm.torch.accelerate  # noqa: F401
from fusecomm.torch import _compat
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.recovery import restart
from fusecomm.torch.recovery.calls import never


class _Progress:
    """What the Trainer and its callbacks keep in a checkpoint's JSON."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def _callbacks(self) -> list[Any]:
        return [
            each
            for each in self._trainer.callback_handler.callbacks
            if isinstance(each, ExportableState)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self._trainer.state,
            "callbacks": [each.state() for each in self._callbacks()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for callback, saved in zip(self._callbacks(), state["callbacks"], strict=True):
            vars(callback).update(saved.get("attributes", {}))


class SurvivalCallback(TrainerCallback):
    """Makes the Trainer resume from memory after a rank's death.

    Create the Trainer and the callback inside a restartable function, and pass the callback to the
    Trainer's add_callback().

    Args:
        trainer: The Trainer.
        commit_every: As for fusecomm.torch.steps().
    """

    def __init__(self, trainer: Trainer, *, commit_every: int | None = None) -> None:
        if restart.current is None:
            raise refusal("make the Trainer inside a function with @fusecomm.torch.restartable")
        self._run, self._trainer, self._commit_every = restart.current, trainer, commit_every
        self._generators: Any = None  # Their state, until the first step after a restart.
        vars(trainer)["train"] = functools.partial(self._train, trainer.train)

    def _train(
        self, train: Any, resume_from_checkpoint: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if (reader := self._run.read_commit()) is None:
            return train(resume_from_checkpoint, *rest, **named)
        is_ours = reader.header.call.matches(self._run.loop.next_call(never))
        progress = reader.state(reader.kinds.index("_Progress"), rank=0) if is_ours else None
        reader.finish()
        if progress is None:  # The commit is of a later call, so this one is done anew.
            self._run.note_rolled_back(0)
            return train(resume_from_checkpoint, *rest, **named)
        # Only by this file does the Trainer know which epochs and batches to skip.
        with tempfile.TemporaryDirectory() as folder:
            progress["state"].save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
            _compat.let_trainer_resume_from_state_alone(self._trainer, folder)
            return train(folder, *rest, **named)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._run.job is None:  # There are no other ranks.
            return
        trainer, loop = self._trainer, self._run.loop
        loop.enter(never, 0, self._commit_every)
        scaler = trainer.accelerator.scaler
        loop.state.replace(
            [
                trainer.model_wrapped,
                trainer.optimizer,
                trainer.lr_scheduler,
                scaler,
                _Progress(trainer),
            ]
        )
        self._generators = None
        if (reader := self._run.read_commit()) is not None:
            self._run.roll_back(reader)
            self._generators = loop.state.generators.save()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """By now the step before has been evaluated and saved, and this one's batches are drawn."""
        if self._run.job is None:
            return
        loop = self._run.loop
        if self._generators is not None:
            loop.state.generators.load(self._generators)
        self._generators, loop.step = None, self._trainer.state.global_step
        loop.check()
