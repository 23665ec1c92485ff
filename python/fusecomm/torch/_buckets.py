"""Which parameters a module has now, and the plan of buckets for their gradients."""

from collections.abc import Callable, Iterable

import torch
from torch.distributed.tensor import DTensor

from fusecomm._residuals import State, merged
from fusecomm.torch._errors import refusal
from fusecomm.torch._gradient import Gradient, form_of
from fusecomm.torch._sync import Sync, has_error_feedback
from fusecomm.torch.communicator import Communicator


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
        module: torch.nn.Module,
        options: dict[str, int],
        tunes: bool,
        on_arrival: Callable[[Gradient], None],
    ) -> None:
        self._module, self._options, self._on_arrival = module, options, on_arrival
        self._wants_tuning = self._tuning_due = tunes
        self._unchecked: list[Gradient] = []
        self.other_collectives = 0
        self.gradients: dict[torch.Tensor, Gradient] = {}
        self.order: list[Gradient] = []  # The last fills the first bucket.
        self.sync: Sync | None = None
        self.is_planned = False  # Until then, nothing is sent before backward ends.
        self.scattering: dict[str, int] = {}  # The sharding options, if ranks get only shards.
        self.averaged_elsewhere: set[torch.Tensor] = set()
        # Error feedback that waits for a sync, while the last one has been dropped.
        self._residuals: list[State] = []
        self.refresh()

    def release(self) -> None:
        for gradient in self.gradients.values():
            gradient.release()

    @property
    def collectives(self) -> int:
        return self.other_collectives + (self.sync.collectives if self.sync else 0)

    def device(self) -> torch.device:
        devices = {parameter.device for parameter in self.gradients}
        if len(devices) != 1:
            raise ValueError(
                f"the trainable parameters must be on one device, not on {len(devices)}"
            )
        return devices.pop()

    def refresh(self) -> None:
        """Local. Follows parameters that were unfrozen, added, replaced or converted."""
        current: dict[torch.Tensor, Gradient] = {}
        changed = False
        with torch._C.DisableTorchFunctionSubclass():
            for name, parameter in self._module.named_parameters():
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
                    in_float32 = bool(self._options["accumulate_in_float32"])
                    current[parameter] = Gradient(name, parameter, in_float32, self._on_arrival)
                    self._unchecked.append(current[parameter])
        for known in self.gradients.values():
            if current.get(known.parameter) is not known:
                changed = self._check_changeable(known.name)
                known.release()
        if changed:
            self.gradients, self.is_planned = current, False
            self._tuning_due = self._wants_tuning
            self._drop_sync()

    def _check_changeable(self, name: str) -> bool:
        if self.scattering:
            raise refusal(
                f"'{name}' was frozen or had another form when the optimizer was made, and with "
                "reduce_scatter=True its buckets cannot change; leave that option out"
            )
        return True

    def _drop_sync(self) -> None:
        if self.sync is not None and has_error_feedback(self._options):
            self._residuals = [self.sync.residuals().get()]
        self.other_collectives, self.sync, self.order = self.collectives, None, []
        for gradient in self.gradients.values():
            gradient.leave_bucket()

    def create(self, comm: Communicator, forward_order: Iterable[Gradient]) -> None:
        """Collective."""
        self._drop_sync()  # Its memory goes before the new one's comes.
        self.order, self._unchecked = list(forward_order), []
        named = {gradient.name: gradient.parameter for gradient in self.order}
        self.sync = Sync(comm, named, **self._options, **self.scattering)
        if self._residuals:
            self.sync.residuals().set(self._residuals, skips_resized=True)
            self._residuals = []
        self._enter()

    def restart(self, comm: Communicator) -> None:
        """Collective. As after wrapping, since a new rank knows nothing else."""
        self.is_planned, self._tuning_due = False, self._wants_tuning
        # The lost step has left the residuals half updated.
        self.other_collectives, self.sync, self._residuals = self.collectives, None, []
        self.create(comm, self.gradients.values())

    def residuals(self) -> State:
        if self.sync is not None:
            return self.sync.residuals().get()
        return merged(self._residuals)

    def load_residuals(self, states: list[State]) -> None:
        if self.sync is None:
            self._residuals = states
        else:
            self.sync.residuals().set(states)

    def _enter(self) -> None:
        assert self.sync is not None
        for index, gradient in enumerate(self.order):
            gradient.enter_bucket(self.sync, index)

    def plan(self, comm: Communicator, arrived: Iterable[Gradient] | None) -> None:
        """Collective. Buckets fill in the order of arrival, with what any rank lacks at the end."""
        self.device()
        gradients = list(self.gradients.values())
        times = {each: time for time, each in enumerate(arrived or ()) if not each.comes_last}
        never = 0 if arrived is None else len(gradients)
        latest = comm._maximum(
            (times.get(gradient, never) for gradient in gradients), "planning the buckets"
        )
        new = [each for each in self._unchecked if self.gradients.get(each.parameter) is each]
        for gradient, differs in zip(new, comm._differing(g.parameter for g in new), strict=True):
            if differs:
                raise refusal(
                    f"'{gradient.name}' is new since the model was wrapped, and differs between "
                    "ranks; give it the same values on all, or wrap the model anew"
                )
        order = [gradients[i] for i in sorted(range(len(latest)), key=lambda i: -latest[i])]
        if self.sync is None or (self.sync.buckets > 1 and order != self.order):
            self.create(comm, order)
        self.is_planned = True

    def tune_if_due(self) -> None:
        """Collective, after a step in which gradients were sent as they came."""
        if self._tuning_due and not self.scattering:
            assert self.sync is not None
            self._tuning_due = False
            self.other_collectives = self.collectives
            self.sync.tune()
            self._enter()
            for gradient in self.order:
                gradient.move_to_bucket()

    def scatter(self, comm: Communicator, **sharding: int) -> Sync:
        """Collective. From now on each rank gets only its shard of the averaged gradients."""
        if self.scattering and self.scattering != sharding:
            raise ValueError("optimizers with reduce_scatter=True must shard one model alike")
        if not self.scattering:
            for parameter in self.gradients:
                parameter.grad, parameter.data = None, parameter.data.contiguous()
            self.refresh()
            self.scattering, self.is_planned = sharding, True
            self.create(comm, self.gradients.values())
        assert self.sync is not None
        return self.sync
