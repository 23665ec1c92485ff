"""The course of a data-parallel step, from a backward pass's first gradient to the average."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fusecomm import _C
from fusecomm.non_finite import NonFinite
from fusecomm.torch import _compat
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error, refusal
from fusecomm.torch.data_parallel.buckets import Buckets
from fusecomm.torch.data_parallel.drift import DriftCheck
from fusecomm.torch.data_parallel.gradient import Gradient
from fusecomm.torch.data_parallel.join import Event, Membership
from fusecomm.torch.data_parallel.recovery import Recovery
from fusecomm.torch.data_parallel.replicated import Replicated
from fusecomm.torch.data_parallel.sync import SyncOptions, TensorSync

# Oldest first.
reducers: "weakref.WeakKeyDictionary[Reducer, None]" = weakref.WeakKeyDictionary()


def reducers_of(parameters: list[torch.Tensor]) -> list["Reducer"]:
    return [each for each in reducers if not each.buckets.gradients.keys().isdisjoint(parameters)]


def edited_too_early(gradient: Gradient) -> Exception:
    return refusal(
        f"the gradient of '{gradient.name}' was set or changed before it was averaged, which "
        "backward does not do under no_sync() or through .module; call the model's "
        "average_gradients() before changing it"
    )


def _add_advice(error: Error) -> None:
    if error.status == "mismatch" and ".module" not in str(error):
        error.args = (
            f"{error}. All ranks must train the same parameters, as each forward pass with "
            "gradients finds them; for one that not all ranks make, call .module instead",
        )


class _Step:
    def __init__(self, is_alive: Callable[[], object]) -> None:
        self.is_alive = is_alive  # False once its backward pass has ended, as by an exception.
        self.arrived: dict[Gradient, None] = {}
        self.sent: set[Gradient] = set()
        self.came_again: Gradient | None = None
        self.root: int | None = None  # The rank whose buffers count, once the peers are involved.
        self.has_joined = False  # Whether any rank has, under Join.
        self.is_due = False
        # Once the first gradient has gone, unless each needs the recovery's or the profiler's care.
        self.sends_directly = False


class Reducer:
    def __init__(
        self,
        module: torch.nn.Module,
        connect: Callable[[torch.device], TensorCommunicator],
        options: SyncOptions,
        tunes: bool,
        shares_buffers: bool,
    ) -> None:
        this = weakref.proxy(self)
        self.module, self._connect = module, connect
        self.replicated = Replicated(module, shares_buffers)
        self.buckets = Buckets(
            self.replicated, options, tunes, lambda gradient: this.on_arrival(gradient)
        )
        weakref.finalize(self, self.buckets.release)
        self.drift = DriftCheck(self.buckets.weights, "the replicas")
        self.join = Membership()
        self.recovery = Recovery()
        self.tokens: float | None = None
        self.non_finite: NonFinite | None = None
        self.is_enabled = True  # Not under no_sync().
        self.is_run_by_pipeline = False  # Which then says when a step begins and ends.
        # For when there is no output by which to know the backward pass.
        self.averages_next_backward = False
        self._is_container = getattr(module.forward, "__func__", None) is torch.nn.Module.forward
        # The count of reductions, and what it was at each optimizer's last step.
        self.reductions = 0
        self.stepped: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._comm: TensorCommunicator | None = None
        self._step: _Step | None = None
        self._buffers_due = False
        self._checked_task = -1
        reducers[self] = None

    @property
    def comm(self) -> TensorCommunicator:
        """Collective the first time."""
        if self._comm is None:
            self._comm = self._connect(self.buckets.device())
        return self._comm

    @comm.setter
    def comm(self, successor: TensorCommunicator) -> None:
        self._comm = successor

    def start(self) -> None:
        """Collective."""
        self.buckets.create(self.comm)
        self.comm.broadcast(self.replicated.tensors())
        self._buffers_due = self.replicated.has_buffers

    def communicate(self, work: Callable[[], object], decides_step: bool = False) -> None:
        """All work that needs other ranks goes through here."""
        try:
            self.recovery.run(work, decides_step=decides_step)
        except Error as error:
            _add_advice(error)
            raise

    def drop_step(self) -> None:
        """The gradients become zeros, since GradScaler needs some. The step guard removes them."""
        self._step, self.tokens, self.averages_next_backward = None, None, False
        for parameter, gradient in self.buckets.gradients.items():
            parameter.grad = None if parameter.grad is None else torch.zeros_like(parameter)
            gradient.forget()

    def restart(self) -> None:
        """Collective, on a new communicator."""
        self._step, self.tokens, self.averages_next_backward = None, None, False
        self.buckets.refresh()
        self.buckets.move(self.comm)
        self.drift.reset()

    def state_between_steps(self) -> dict[str, Any]:
        """What the next step depends on, beside the module, its gradients and error feedback."""
        gradients = {each.name: each.state() for each in self.buckets.gradients.values()}
        return {"buffers_due": self._buffers_due, "tokens": self.tokens, "gradients": gradients}

    def load_state_between_steps(self, state: dict[str, Any]) -> None:
        """Once the parameters have their gradients back."""
        self._buffers_due, self.tokens = state["buffers_due"], state["tokens"]
        for each in self.buckets.gradients.values():
            each.load_state(*state["gradients"].get(each.name, (False, None)))

    # ---- Before backward. ----

    def prepare(self) -> None:
        """Before a forward pass that may be followed by backward."""
        if not self.is_in_step():
            self.buckets.refresh()
            self.communicate(self._share_buffers_if_due)

    def prepare_pipeline(self) -> _C.Sync | None:
        """Collective. The sync for the runner to drive, unless there is nothing to train."""
        self.prepare()
        return self.buckets.ensure_sync(self.comm).native if self._has_trainable() else None

    def _has_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.buckets.gradients)

    def _share_buffers_if_due(self) -> None:
        if not self._buffers_due or not self.replicated.buffers():
            return
        try:
            self.share_buffers(self.join.announce(self.comm, Event.BUFFERS).root)
        except Error as error:
            error.args = (
                f"{error}. A forward pass with gradients shares the buffers; for one that not all "
                "ranks make, call .module instead",
            )
            raise

    def share_buffers(self, root: int) -> None:
        self._buffers_due = False
        self.comm.broadcast(self.replicated.buffers(), root)

    def is_in_step(self) -> bool:
        """First it clears away a step whose backward pass has failed."""
        step = self._step
        if step is None or step.is_alive():
            return step is not None
        try:
            if self.buckets.sync is not None:
                self.buckets.sync.reset()
        except Error:
            reason = "a backward pass failed after gradients had been sent"
            self.comm.native.abort(reason)
            raise refusal(f"{reason}, so the ranks are out of step; wrap the model anew") from None
        self._step = None
        for gradient in step.arrived:
            gradient.is_local = True
            gradient.watch()
        return False

    # ---- In backward. ----

    def check_accumulated(self) -> None:
        """Before backward adds to them."""
        task = _compat.current_backward_pass()
        if (
            task == self._checked_task
            or self._step is not None
            or not _compat.accumulates_gradients()
        ):
            return
        self._checked_task = task
        for each in self.buckets.gradients.values():
            if each.is_local and each.is_edited() and not each.is_zeroed():
                raise edited_too_early(each)

    def on_output_gradient(self) -> None:
        """The step must end with the outermost backward pass, not with one inside a checkpoint."""
        if not self.is_in_step():

            @_compat.not_compiled
            def end() -> None:
                self.end()

            self._step = _Step(weakref.ref(end))
            _compat.call_after_backward(end)
        # Not so in autograd.grad(), which leaves the parameters' gradients alone.
        assert self._step is not None
        self._step.is_due |= _compat.accumulates_gradients()

    def begin(self) -> None:
        """For a caller who also calls end() or abandon()."""
        self.is_in_step()
        self._step = _Step(lambda: True)
        self._step.is_due = True

    def abandon(self) -> None:
        if self._step is not None:
            self._step.is_alive = lambda: False

    def on_arrival(self, gradient: Gradient) -> None:
        step = self._step
        if step and step.sends_directly and gradient not in step.arrived and step.is_alive():
            try:
                step.arrived[gradient] = None
                if gradient.send_if_plain():
                    return step.sent.add(gradient)
                del step.arrived[gradient]
            except Error as error:
                _add_advice(error)
                raise
        gradient.sparsity.before_densifying()
        self._take(gradient)
        gradient.sparsity.note_dense()

    def _take(self, gradient: Gradient) -> None:
        gradient.round_sum()
        is_awaited = self.averages_next_backward or self._is_container and self.is_enabled
        if not self.is_in_step() and is_awaited and not self.is_run_by_pipeline:
            self.on_output_gradient()
        step = self._step
        if step is None:
            if self.buckets.is_planned and not gradient.has_other_hooks():
                gradient.move_to_bucket()
            gradient.is_local = True
            return gradient.watch()
        if gradient in step.arrived:
            gradient.comes_last = True
            step.came_again = gradient if gradient in step.sent else step.came_again
        step.arrived[gradient] = None
        if self.buckets.is_planned and not (gradient.comes_last or gradient.has_other_hooks()):
            self.communicate(lambda: self._send(step, gradient))

    def _send(self, step: _Step, gradient: Gradient) -> None:
        if not step.sent:
            self._involve_peers(step)
            self._weigh()
        step.sent.add(gradient)
        gradient.send()
        step.sends_directly = not (self.recovery.survives or _compat.may_be_profiling())

    def _involve_peers(self, step: _Step) -> None:
        if step.root is None:
            announced = self.join.announce(self.comm, Event.AVERAGE, int(self.tokens is not None))
            step.root, step.has_joined = announced
            if self.tokens is None and announced.has_joined and not self.join.divides_by_all:
                self.tokens = 1

    def _weigh(self) -> None:
        if self.tokens is not None:
            assert self.buckets.sync is not None
            self.buckets.sync.native.set_token_count(self.tokens)

    # ---- The end of backward. ----

    def end(self, joined_root: int | None = None) -> None:
        """Collective, unless the backward pass has had nothing to do with the parameters."""
        step = self._step
        assert step is not None
        self.averages_next_backward = False
        if not step.arrived and not (step.is_due and self._has_trainable()):
            self._step = None
            return
        if joined_root is not None:
            step.root, step.has_joined = joined_root, True
        self.abandon()  # In case that something fails.

        def average() -> None:
            self.flush().finish()
            self.publish()

        self.communicate(average, decides_step=True)

    def flush(self) -> TensorSync:
        """Sends what is left. The order in which it does so is that of the next plan."""
        step = self._step
        assert step is not None
        self._involve_peers(step)
        sync = self.buckets.ensure_sync(self.comm)
        if not step.sent:
            self._weigh()
        if not step.sent.issuperset(gradients := self.buckets.gradients.values()):
            on_time = (each for each in step.arrived if not each.comes_last)
            for gradient in dict.fromkeys([*on_time, *reversed(gradients)]):
                if gradient not in step.sent:
                    gradient.send()
        if step.came_again is not None:
            step.came_again.mark_stale()
        sync.flush()
        return sync

    def publish(self) -> None:
        """Collective, once the sync has finished. The parameters get their averaged gradients."""
        step, buckets, sync = self._step, self.buckets, self.buckets.sync
        assert step is not None and step.root is not None and sync is not None
        unused, stale = sync.native.unused()
        self._step, self.tokens, self.non_finite = None, None, sync.non_finite()
        gradients: list[Gradient | None] = list(buckets.gradients.values())
        for index in unused:
            gradients[index] = None
        for gradient in filter(None, gradients):
            gradient.receive()
            if buckets.sharding:
                gradient.watch()
        self.reductions += 1
        if stale:
            self._refuse_second_arrival(list(buckets.gradients.values())[stale[-1]])
        buckets.improve_plan()
        self.share_buffers(step.root)  # So that any rank can evaluate, even alone.
        self._buffers_due = self.replicated.has_buffers
        if not step.has_joined:  # The weights of ranks that have joined stand still.
            self.drift.compare_if_due(self.comm, has_optimizer=bool(self.stepped))

    def _refuse_second_arrival(self, gradient: Gradient) -> None:
        gradient.comes_last = True
        self.buckets.unplan()
        self.module.zero_grad()
        raise refusal(
            f"'{gradient.name}' got a second gradient after its first had been sent, as from two "
            "reentrant checkpoints; the gradients are dropped. Use use_reentrant=False, or run "
            "the step again: it will then wait for that parameter"
        )

    def average(self) -> None:
        """Collective."""
        self.is_in_step()
        self.buckets.refresh()
        self.begin()
        self.end()

    def share_gradient_flags(self, has_unreduced: bool, has_edited: bool) -> list[int]:
        """Collective. Whether any rank has such gradients."""
        return self.comm.maximum([has_unreduced, has_edited], "an optimizer's step or clipping")
