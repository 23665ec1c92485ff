"""Which parameters a module has now, and the plan of buckets for their gradients."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch.distributed.tensor import DTensor

from fusecomm.error_feedback import State, merged
from fusecomm.torch import _compat
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.data_parallel.gradient import Gradient, form_of
from fusecomm.torch.data_parallel.replicated import Replicated
from fusecomm.torch.data_parallel.sync import SyncOptions, TensorSync, has_error_feedback


def _check_kind(name: str, parameter: torch.Tensor) -> None:
    if isinstance(parameter, DTensor):
        raise refusal(
            f"'{name}' is a DTensor, which DataParallel does not take; use FSDP2, "
            "or DistributedDataParallel on the fusecomm backend"
        )
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
        raise refusal(f"'{name}' has no values yet; run or materialise the model, then wrap it")


class Buckets:
    def __init__(
        self,
        replicated: Replicated,
        options: SyncOptions,
        tunes: bool,
        on_arrival: Callable[[Gradient], None],
    ) -> None:
        self._replicated, self.options, self._on_arrival = replicated, options, on_arrival
        self.tunes = self._tuning_due = tunes
        self._unchecked: list[Gradient] = []
        self.other_collectives = 0
        self.gradients: dict[torch.Tensor, Gradient] = {}  # In the order of the sync's tensors.
        self.sync: TensorSync | None = None
        self.is_planned = False  # Until then, nothing is sent before backward ends.
        self.sharding = SyncOptions()  # Empty, unless ranks get only shards of the gradients.
        self.averaged_elsewhere: set[torch.Tensor] = set()
        # Error feedback that waits for a sync, while the last one has been dropped.
        self._residuals: list[tuple[list[State], Collection[str] | None]] = []
        self._refreshed_for: object = None
        self.refresh()

    def release(self) -> None:
        if self.sync is not None:
            self.sync.abort_unfinished_step()
        for gradient in self.gradients.values():
            gradient.release()

    @property
    def collectives(self) -> int:
        return self.other_collectives + (self.sync.native.collectives if self.sync else 0)

    def weights(self) -> dict[str, torch.Tensor]:
        return {gradient.name: parameter for parameter, gradient in self.gradients.items()}

    def device(self) -> torch.device:
        devices = {parameter.device for parameter in self.gradients}
        if len(devices) != 1:
            raise ValueError(
                f"the trainable parameters must be on one device, not on {len(devices)}"
            )
        return devices.pop()

    def refresh(self) -> None:
        """Local. Follows parameters that were unfrozen, added, replaced or converted."""
        now = self._replicated.forms(), self.averaged_elsewhere
        if now != self._refreshed_for:
            self._follow_parameters()
            self._refreshed_for = now
            return
        with _compat.without_subclasses():
            for gradient in self.gradients.values():
                gradient.note_given()

    def _follow_parameters(self) -> None:
        current: dict[torch.Tensor, Gradient] = {}
        changed = False
        with _compat.without_subclasses():
            for name, parameter in self._replicated.named_parameters():
                if parameter in self.averaged_elsewhere:
                    continue
                known = self.gradients.get(parameter)
                if known is not None and known.form == form_of(parameter):
                    known.note_given()
                    current[parameter] = known
                    continue
                _check_kind(name, parameter)
                if parameter.requires_grad:
                    changed = self._check_changeable(name)
                    in_float32 = bool(self.options["accumulate_in_float32"])
                    current[parameter] = Gradient(name, parameter, in_float32, self._on_arrival)
                    self._unchecked.append(current[parameter])
        for known in self.gradients.values():
            if current.get(known.parameter) is not known:
                changed = self._check_changeable(known.name)
                known.release()
        if changed:
            self.gradients = current
            self.unplan()
            self._drop_sync()

    def _check_changeable(self, name: str) -> bool:
        if self.sharding:
            raise refusal(
                f"'{name}' was frozen or had another form when the optimizer was made, and with "
                "reduce_scatter=True its buckets cannot change; leave that option out"
            )
        return True

    def _drop_sync(self) -> None:
        if self.sync is not None and has_error_feedback(self.options):
            self._residuals = [([self.sync.residuals().get()], None)]
        self.other_collectives, self.sync = self.collectives, None
        for gradient in self.gradients.values():
            gradient.leave_bucket()

    def create(self, comm: TensorCommunicator) -> TensorSync:
        """Collective."""
        self._drop_sync()  # Its memory goes before the new one's comes.
        self._unchecked = []
        named = {gradient.name: gradient.parameter for gradient in self.gradients.values()}
        self.sync = TensorSync(comm, named, self.options | self.sharding)
        while self._residuals:
            self.sync.residuals().set(*self._residuals.pop(0), skips_resized=True)
        self._enter(self.sync)
        return self.sync

    def ensure_sync(self, comm: TensorCommunicator) -> TensorSync:
        """Collective if the parameters have changed."""
        if self.sync is not None:
            return self.sync
        self.device()
        comm.maximum([0] * len(self.gradients), "planning the buckets")
        new = [each for each in self._unchecked if self.gradients.get(each.parameter) is each]
        for gradient, differs in zip(new, comm.differing(g.parameter for g in new), strict=True):
            if differs:
                raise refusal(
                    f"'{gradient.name}' is new since the model was wrapped, and differs between "
                    "ranks; give it the same values on all, or wrap the model anew"
                )
        return self.create(comm)

    def move(self, comm: TensorCommunicator) -> None:
        """Collective. It is then as after wrapping, since a new rank knows nothing else."""
        self.unplan()
        self._residuals = []  # The lost step has left them half updated.
        if self.sync is None:
            self.create(comm)
            return
        before = self.collectives
        self.sync.move(comm)
        self.other_collectives = before
        self._enter(self.sync)

    def send_last(self, parameter: torch.Tensor) -> None:
        """Its gradient may change until backward has ended."""
        if parameter in self.gradients:
            self.gradients[parameter].comes_last = True

    def unplan(self) -> None:
        self.is_planned, self._tuning_due = bool(self.sharding), self.tunes

    def residuals(self) -> State:
        if self.sync is not None:
            return self.sync.residuals().get()
        return merged(self._residuals[-1][0] if self._residuals else [])

    def load_residuals(self, states: list[State], only: Collection[str] | None = None) -> None:
        if self.sync is None:
            self._residuals.append((states, only))
        else:
            self.sync.residuals().set(states, only)

    def _enter(self, sync: TensorSync) -> None:
        for index, gradient in enumerate(self.gradients.values()):
            gradient.enter_bucket(sync, index)

    def improve_plan(self) -> None:
        """Collective, after a step. The first one orders the buckets, and the second sizes them."""
        assert self.sync is not None
        tunes, orders = self.is_planned and self._tuning_due, not self.is_planned
        self.is_planned = True
        if not self.sharding and (tunes or orders and self.sync.native.buckets > 1):
            self._tuning_due &= not tunes
            self.other_collectives = self.collectives
            self.sync.rebuild(tunes)
            self._enter(self.sync)
            for gradient in self.gradients.values():
                gradient.move_to_bucket()

    def shard(self, comm: TensorCommunicator, sharding: SyncOptions) -> TensorSync:
        """Collective. From now on each rank gets only its shard of the averaged gradients."""
        if self.sharding and self.sharding != sharding:
            raise ValueError("optimizers with reduce_scatter=True must shard one model alike")
        if self.sharding:
            return self.ensure_sync(comm)
        for parameter in self.gradients:
            parameter.grad, parameter.data = None, parameter.data.contiguous()
        self.refresh()
        self.sharding, self.is_planned = sharding, True
        return self.create(comm)


def assign_shared(chunks: Sequence[tuple[torch.nn.Module, Buckets]]) -> None:
    """A parameter of several chunks on this rank is averaged by the first, after all have added."""
    first_with: dict[torch.Tensor, Buckets] = {}
    for module, buckets in chunks if len(chunks) > 1 else ():
        shared: set[torch.Tensor] = {
            p for p in module.parameters() if first_with.setdefault(p, buckets) is not buckets
        }
        if shared != buckets.averaged_elsewhere:
            buckets.averaged_elsewhere = shared
            buckets.refresh()
        for parameter in shared:
            first_with[parameter].refresh()
            first_with[parameter].send_last(parameter)
