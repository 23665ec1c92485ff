"""The groups of tensor, data and pipeline parallelism."""

import re
from ctypes import byref, c_void_p

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fusecomm import _abi, _binding
from fusecomm.torch.communicator import Communicator, Group, process_group_of

_AXES = ("tp", "dp", "pp")


class Grid:
    """This rank's tensor-, data- and pipeline-parallel groups, as in Megatron-LM. Collective."""

    def __init__(
        self, group: Group = None, *, tp: int = 1, pp: int = 1, order: str = "tp-dp-pp"
    ) -> None:
        world = Communicator.of(group)
        # DataParallel asks for SHARP itself, when it knows that the model is on a GPU.
        options = _binding.GridOptions(
            tp=tp, pp=pp, order=order.encode(), sharp=_abi.sharp_mode("off")
        )
        grid = _abi.Handle("grid", _abi.get("grid_create", world, byref(options)), world)
        self.tp, self.dp, self.pp = (
            Communicator(c_void_p(_abi.api.fusecomm_grid_comm(grid, axis)), grid)
            for axis in range(3)
        )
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
