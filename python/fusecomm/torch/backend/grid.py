"""The groups of tensor, data and pipeline parallelism."""

import re

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fusecomm.torch.backend.communicator import Group, TensorCommunicator, process_group_of

_AXES = ("tp", "dp", "pp")


class Grid:
    """This rank's tensor-, data- and pipeline-parallel groups, as in Megatron-LM. Collective."""

    def __init__(
        self, group: Group = None, *, tp: int = 1, pp: int = 1, order: str = "tp-dp-pp"
    ) -> None:
        # DataParallel asks for SHARP itself, when it knows that the model is on a GPU.
        groups = TensorCommunicator.of(group).native.create_grid(tp, pp, order)
        self.tp, self.dp, self.pp = map(TensorCommunicator, groups)
        self._group, self._order = process_group_of(group), order
        self._meshes: dict[str, DeviceMesh] = {}

    def device_mesh(self, device_type: str = "cpu") -> DeviceMesh:
        """Collective for the whole job, the first time. Its dimensions are "tp", "dp" and "pp"."""
        if self._group is None:
            raise ValueError("a mesh needs a Grid that was made from a process group")
        if device_type not in self._meshes:
            named = [name for name in re.findall("[a-z]+", self._order.lower()) if name in _AXES]
            # An order names the fastest axis first, and a mesh last.
            names = tuple(dict.fromkeys([*named, *_AXES]))[::-1]
            ranks = torch.tensor(dist.get_process_group_ranks(self._group), device="cpu")
            mesh = ranks.view([getattr(self, name).size for name in names])
            self._meshes[device_type] = DeviceMesh(device_type, mesh, mesh_dim_names=names)
        return self._meshes[device_type]

    def process_group(self, axis: str) -> dist.ProcessGroup:
        """Collective the first time. This rank's group along "tp", "dp" or "pp"."""
        return (next(iter(self._meshes.values()), None) or self.device_mesh()).get_group(axis)
