"""Notices replicas whose weights or learning rates have drifted apart.

Weights are sampled just before an optimizer's step, since a method such as SAM perturbs them on
each rank during the passes. Samples are compared at the next averaging, to which all ranks come.
Frozen weights are left out, since scripts keep moving averages in them on one rank alone.
"""

import logging
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence

import torch

from fusecomm.torch.backend import gpu
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.backend.tensors import quick_checksums

_INTERVAL = 96  # In averagings. With the wait for a sample, drift shows within 100 steps.
_BITS = (1 << 62) - 1


def _split(values: Sequence[Hashable]) -> tuple[int, str]:
    """A rank of the largest party, and a phrase that names those who differ from it."""
    usual = values.index(Counter(values).most_common(1)[0][0])
    others = [f"rank {rank}" for rank, value in enumerate(values) if value != values[usual]]
    more = f" and {len(others) - 8} more" if len(others) > 8 else ""
    return usual, f"{', '.join(others[:8])}{more}"


def _arithmetic(device: torch.device) -> tuple[object, ...]:
    """What may change the last bits of a sum, such as the norm that clipping divides by."""
    if device.type == "cpu":
        return (
            str(torch.__version__),
            torch.get_num_threads(),
            torch.backends.cpu.get_cpu_capability(),
        )
    return str(torch.__version__), gpu.runtime.get_device_name(device)


class DriftCheck:
    def __init__(self, weights: Callable[[], Mapping[str, torch.Tensor]], who: str) -> None:
        self._weights, self._who = weights, who
        self.reset()

    def reset(self) -> None:
        """On all ranks, when they have been made alike."""
        self._count, self._all_rates = 0, 0
        self._rates: dict[int, list[float]] = {}
        self._sample: dict[str, int] | None = None

    def sample_if_due(self) -> None:
        if self._count >= _INTERVAL - 1 and self._sample is None:
            weights = self._weights()
            self._sample = dict(zip(weights, quick_checksums(list(weights.values())), strict=True))

    def before_step(self, optimizer: torch.optim.Optimizer, among: Container[torch.Tensor]) -> None:
        rates = []
        for group in optimizer.param_groups:
            rate = group.get("lr") or 0
            # Reading a rate from a GPU would make the host wait. The weights then show the drift.
            if getattr(rate, "is_cpu", True) and any(map(among.__contains__, group["params"])):
                rates.append(float(rate))
                self._all_rates += hash(rates[-1]) * len(rates)
        if rates or any(map(among.__contains__, parameters_of(optimizer))):
            self._rates[id(optimizer)] = rates
            self.sample_if_due()

    def compare_if_due(self, comm: TensorCommunicator, has_optimizer: bool) -> None:
        """Collective."""
        if not has_optimizer:
            self.sample_if_due()
        self._count += 1
        if self._count < _INTERVAL:
            return
        sample, all_rates = self._sample, self._all_rates & _BITS
        rates = [rate for each in self._rates.values() for rate in each]
        own = hash((all_rates, *(sample or {}).values())) & _BITS
        is_early, most, least = comm.maximum([sample is None, own, -own], "comparing replicas")
        if is_early:
            return
        self.reset()
        if most != -least:
            self._explain(comm, *zip(*comm.all_gather((sample, all_rates, rates)), strict=True))

    def _explain(
        self,
        comm: TensorCommunicator,
        samples: Sequence[dict[str, int]],
        all_rates: Sequence[int],
        rates: Sequence[list[float]],
    ) -> None:
        names = [name for name in samples[0] if len({each.get(name) for each in samples}) > 1]
        findings = []
        if names:
            root, others = _split([each.get(names[0]) for each in samples])
            if len(set(all_rates)) == 1 and self._repair_rounding(comm, names, root):
                return
            findings.append(f"'{names[0]}' differs between rank {root} and {others}")
        remedy = (
            "Change weights and averaged gradients alike on all ranks; if you do, suspect that "
            "rank's hardware"
        )
        if len(set(all_rates)) > 1:
            root, others = _split(all_rates)
            odd = next(rank for rank, each in enumerate(all_rates) if each != all_rates[root])
            findings.append(
                f"the learning rates have differed between rank {root} and {others} (last "
                f"{rates[root]} on rank {root}, and {rates[odd]} on rank {odd})"
            )
            remedy = (
                "Step schedulers alike on all ranks, on values that are averaged over the ranks"
            )
        raise Error(f"{self._who} have drifted apart: {', and '.join(findings)}. {remedy}", "drift")

    def _repair_rounding(self, comm: TensorCommunicator, names: list[str], root: int) -> bool:
        """Ranks that compute differently drift by rounding, through nobody's fault."""
        weights = self._weights()
        tensors = [weights[name].detach() for name in names if name in weights]
        if not tensors or len(set(comm.all_gather(_arithmetic(tensors[0].device)))) == 1:
            return False
        is_far = False
        for own in tensors:
            comm.broadcast([theirs := own.clone()], root)
            bound = max(4 * torch.finfo(own.dtype).eps, 1e-4) * theirs.abs().max()
            is_far |= not (own - theirs).abs().max() <= bound
        if comm.maximum([is_far], "the size of the drift")[0]:
            return False
        comm.broadcast(tensors, root)
        logging.getLogger("fusecomm").info(
            "ranks that round differently have taken rank %d's weights", root
        )
        return True
