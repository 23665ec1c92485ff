"""The course of a data-parallel step, from a backward pass's first gradient to the average."""

import weakref
from collections.abc import Callable, Iterable
from ctypes import c_double
from typing import Any

import torch

from fusecomm import _abi
from fusecomm.non_finite import NonFinite
from fusecomm.torch._buckets import Buckets
from fusecomm.torch._errors import refusal
from fusecomm.torch._gradient import Gradient
from fusecomm.torch._join import Event, Membership
from fusecomm.torch._survival import Survival
from fusecomm.torch.communicator import Communicator

# Oldest first.
reducers: "weakref.WeakKeyDictionary[Reducer, None]" = weakref.WeakKeyDictionary()


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _edited_too_early(gradient: Gradient) -> Exception:
    return refusal(
        f"the gradient of '{gradient.name}' was set or changed before it was averaged, which "
        "backward does not do under no_sync() or through .module; call the model's "
        "average_gradients() before changing it"
    )


class _Step:
    def __init__(self, is_alive: Callable[[], object]) -> None:
        self.is_alive = is_alive  # False once its backward pass has ended, as by an exception.
        self.arrived: dict[Gradient, None] = {}
        self.sent: set[Gradient] = set()
        self.came_again: Gradient | None = None
        self.root: int | None = None  # The rank whose buffers count, once the peers are involved.
        self.is_due = False


class Reducer:
    def __init__(
        self,
        module: torch.nn.Module,
        connect: Callable[[torch.device], Communicator],
        options: dict[str, int],
        tunes: bool,
        shares_buffers: bool,
    ) -> None:
        this = weakref.proxy(self)
        self.module, self._connect, self.shares_buffers = module, connect, shares_buffers
        self.buckets = Buckets(module, options, tunes, lambda gradient: this._on_arrival(gradient))
        weakref.finalize(self, self.buckets.release)
        self.join = Membership()
        self.survival: Survival | None = None
        self.tokens: float | None = None
        self.non_finite: NonFinite | None = None
        self.is_enabled = True  # Not under no_sync().
        # For when there is no output by which to know the backward pass.
        self.averages_next_backward = False
        self._is_container = getattr(module.forward, "__func__", None) is torch.nn.Module.forward
        # The count of averagings, and what it was at each optimizer's last step.
        self.averagings = 0
        self.stepped: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._comm: Communicator | None = None
        self._step: _Step | None = None
        self._buffers_due = False
        self._checked_task = -1
        reducers[self] = None

    @property
    def comm(self) -> Communicator:
        """Collective the first time."""
        if self._comm is None:
            self._comm = self._connect(self.buckets.device())
        return self._comm

    def start(self) -> None:
        """Collective."""
        self.buckets.create(self.comm, self.buckets.gradients.values())
        self.comm.broadcast([*self.module.parameters(), *self.module.buffers()])
        self._buffers_due = self.shares_buffers

    # ---- With survive=True. ----

    def with_peers(self, work: Callable[[], object], decides_step: bool = False) -> None:
        try:
            if self.survival is None:
                work()
            else:
                (self.survival.attempt if decides_step else self.survival.run)(work)
        except _abi.Error as error:
            if error.status == "mismatch" and ".module" not in str(error):
                error.args = (
                    f"{error}. All ranks must train the same parameters, as each forward pass with "
                    "gradients finds them; for one that not all ranks make, call .module instead",
                )
            raise

    def drop_step(self) -> None:
        """The gradients become zeros, since GradScaler needs some. The step guard removes them."""
        self._step, self.tokens, self.averages_next_backward = None, None, False
        for parameter, gradient in self.buckets.gradients.items():
            parameter.grad = None if parameter.grad is None else torch.zeros_like(parameter)
            gradient.forget()

    def drop_gradients(self) -> None:
        self.module.zero_grad()
        self.drop_step()

    def restart(self, root: int) -> None:
        """Collective, on a new communicator."""
        self.buckets.refresh()
        self.buckets.restart(self.comm)
        if self.shares_buffers:
            copies = [each.clone() for each in self.module.buffers()]  # A death may tear them.
            self.comm.broadcast(copies, root)
            assert self.survival is not None
            self.survival.check_gpu()
            for buffer, copy in zip(self.module.buffers(), copies, strict=True):
                buffer.data.copy_(copy)
        self._buffers_due = self.shares_buffers

    # ---- Before backward. ----

    def prepare(self) -> None:
        """Before a forward pass that may be followed by backward."""
        self._recover()
        if self._step is not None:
            return
        self.buckets.refresh()
        self.with_peers(self._share_buffers_if_due)

    def _share_buffers_if_due(self) -> None:
        if not self._buffers_due or next(self.module.buffers(), None) is None:
            return
        try:
            self.share_buffers(self.join.announce(self, Event.BUFFERS).root)
        except _abi.Error as error:
            error.args = (
                f"{error}. A forward pass with gradients shares the buffers; for one that not all "
                "ranks make, call .module instead",
            )
            raise

    def share_buffers(self, root: int) -> None:
        self._buffers_due = False
        if self.shares_buffers:
            self.comm.broadcast(list(self.module.buffers()), root)

    def _recover(self) -> None:
        step = self._step
        if step is None or step.is_alive():
            return
        try:
            if self.buckets.sync is not None:
                self.buckets.sync.call("cancel")
        except _abi.Error:
            reason = "a backward pass failed after gradients had been sent"
            _abi.api.fusecomm_comm_abort(self.comm, reason.encode())
            raise refusal(f"{reason}, so the ranks are out of step; wrap the model anew") from None
        self._step = None
        for gradient in step.arrived:
            gradient.is_own = True
            gradient.watch()

    # ---- In backward. ----

    def check_accumulated(self) -> None:
        """Before backward adds to them."""
        task = torch._C._current_graph_task_id()
        if (
            task == self._checked_task
            or self._step is not None
            or not torch.autograd._is_checkpoint_valid()
        ):
            return
        self._checked_task = task
        for each in self.buckets.gradients.values():
            if each.is_own and each.is_edited() and not each.is_zeroed():
                raise _edited_too_early(each)

    def on_output_gradient(self) -> None:
        """The step must end with the outermost backward pass, not with one inside a checkpoint."""
        self._recover()
        if self._step is None:

            def end() -> None:
                self.end()

            self._step = _Step(weakref.ref(end))
            torch.autograd.Variable._execution_engine.queue_callback(end)
        # Not so in autograd.grad(), which leaves the parameters' gradients alone.
        self._step.is_due |= torch.autograd._is_checkpoint_valid()

    def begin(self) -> None:
        """For a caller who also calls end() or abandon()."""
        self._recover()
        self._step = _Step(lambda: True)
        self._step.is_due = True

    def abandon(self) -> None:
        if self._step is not None:
            self._step.is_alive = lambda: False

    def _on_arrival(self, gradient: Gradient) -> None:
        gradient.round_sum()
        self._recover()
        if self._step is None and (
            self.averages_next_backward or self._is_container and self.is_enabled
        ):
            self.on_output_gradient()
        step = self._step
        if step is None:
            if self.buckets.is_planned and not gradient.has_other_hooks():
                gradient.move_to_bucket()
            gradient.is_own = True
            return gradient.watch()
        if gradient in step.arrived:
            gradient.comes_last = True
            step.came_again = gradient if gradient in step.sent else step.came_again
        step.arrived[gradient] = None
        if self.buckets.is_planned and not (gradient.comes_last or gradient.has_other_hooks()):
            self.with_peers(lambda: self._send(step, gradient))

    def _send(self, step: _Step, gradient: Gradient) -> None:
        if not step.sent:
            self._involve_peers(step)
            self._weigh()
        step.sent.add(gradient)
        gradient.send()

    def _involve_peers(self, step: _Step) -> None:
        if step.root is None:
            announced = self.join.announce(self, Event.AVERAGE, int(self.tokens is not None))
            step.root = announced.root
            if self.tokens is None and announced.has_joined and not self.join.divides_by_all:
                self.tokens = 1

    def _weigh(self) -> None:
        if self.tokens is not None:
            assert self.buckets.sync is not None
            self.buckets.sync.call("set_token_count", c_double(self.tokens))

    def end(self, joined_root: int | None = None) -> None:
        """Collective, unless the backward pass has had nothing to do with the parameters."""
        step, buckets = self._step, self.buckets
        assert step is not None
        self.averages_next_backward = False
        if not step.arrived and not (
            step.is_due and any(p.requires_grad for p in buckets.gradients)
        ):
            self._step = None
            return
        self.abandon()  # In case that something fails.
        self.with_peers(lambda: self._average(step, joined_root), decides_step=True)

    def _average(self, step: _Step, joined_root: int | None) -> None:
        buckets = self.buckets
        step.root = step.root if joined_root is None else joined_root
        self._involve_peers(step)
        was_planned = buckets.is_planned
        if not was_planned:
            buckets.plan(self.comm, step.arrived if joined_root is None else None)
        if not step.sent:
            self._weigh()
        gradients = list(buckets.gradients.values())
        for gradient in reversed(buckets.order):
            if gradient not in step.sent:
                gradient.send()
        assert buckets.sync is not None and step.root is not None
        buckets.sync.call("flush")
        came_again = gradients.index(step.came_again) if step.came_again else -1
        came_again, *produced = self.comm._maximum(
            [came_again, *(each.parameter.grad is not None for each in gradients)],
            "the end of backward",
        )
        buckets.sync.call("finish")
        self._step, self.tokens, self.non_finite = None, None, buckets.sync.non_finite()
        self._publish(g for g, exists in zip(gradients, produced, strict=True) if exists)
        if came_again >= 0:
            self._refuse_second_arrival(gradients[came_again])
        if was_planned:
            buckets.tune_if_due()
        self.share_buffers(step.root)  # So that any rank can evaluate, even alone.
        self._buffers_due = self.shares_buffers

    def _publish(self, produced: Iterable[Gradient]) -> None:
        for gradient in produced:
            gradient.receive()
            if self.buckets.scattering:
                gradient.watch()
        self.averagings += 1

    def _refuse_second_arrival(self, gradient: Gradient) -> None:
        gradient.comes_last, self.buckets.is_planned = True, bool(self.buckets.scattering)
        self.module.zero_grad()
        raise refusal(
            f"'{gradient.name}' got a second gradient after its first had been sent, as from two "
            "reentrant checkpoints; the gradients are dropped. Use use_reentrant=False, or run "
            "the step again: it will then wait for that parameter"
        )

    def average(self) -> None:
        """Collective."""
        self._recover()
        self.buckets.refresh()
        self.begin()
        self.end()

    # ---- Before an optimizer's step. ----

    def doubts(self, parameters: Iterable[torch.Tensor], optimizer: object) -> set[torch.Tensor]:
        """Those of `parameters` whose gradient may be this rank's own."""
        self._recover()
        is_stale = optimizer is not None and self.stepped.get(optimizer, 0) == self.averagings
        if is_stale and self._step is None:
            self.buckets.refresh()
        gradients = self.buckets.gradients
        if self._step is not None and _is_in_backward() and any(p in gradients for p in parameters):
            raise refusal("an optimizer cannot step inside backward, before the gradients' average")
        return {
            p
            for p in parameters
            if p in gradients and (is_stale or gradients[p].is_own) and p.grad is not None
        }

    def settle(self, doubted: set[torch.Tensor]) -> None:
        """Collective. Averages what backward has not, as after no_sync(), unless it was edited."""
        gradients = list(self.buckets.gradients.values())
        differing = self.comm._differing(each.parameter.grad for each in gradients)
        if not any(differing) and self.tokens is None and not self.buckets.scattering:
            for gradient in gradients:
                gradient.set_averaged()
            self.averagings += 1
            return
        edited = [
            number
            for number, each in enumerate(gradients)
            if differing[number] and (each.is_own or each.parameter in doubted) and each.is_edited()
        ]
        (number,) = self.comm._maximum([max(edited, default=-1)], "edited gradients")
        if number >= 0:
            raise _edited_too_early(gradients[number])
        self.average()

    def agree(self, optimizer: object) -> None:
        """Collective. Afterwards the gradients are averaged."""
        self.with_peers(lambda: self._agree(optimizer), decides_step=True)

    def _agree(self, optimizer: object) -> None:
        doubted = self.doubts(self.buckets.gradients, optimizer)
        gradients = self.buckets.gradients.values()
        edited = bool(self.buckets.scattering) and any(each.is_edited() for each in gradients)
        self.join.announce(self, Event.AGREE)
        any_doubts, any_edited = self.exchange_doubts(bool(doubted), edited)
        if any_edited:
            raise refusal(
                "gradients have changed since backward, and with reduce_scatter=True that would be "
                "lost: clip with this optimizer's clip_grad_norm_(), or leave that option out"
            )
        if any_doubts:
            self.settle(doubted)

    def exchange_doubts(self, doubts: bool, edited: bool) -> list[int]:
        return self.comm._maximum([doubts, edited], "an optimizer's step or clipping")
