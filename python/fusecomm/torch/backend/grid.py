"""The groups of tensor, data and pipeline parallelism."""

import re

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fusecomm.torch.backend.communicator import Group, TensorCommunicator, process_group_of

_AXES = ("tp", "dp", "pp")


class Grid:
    """This rank's tensor-, data- and pipeline-parallel groups, numbered as in Megatron-LM.

    Creating it is collective. Each group has the attributes `rank` and `size`, and can be passed to
    DataParallel, Pipeline and inspect().

    Args:
        group: The ranks to divide. By default, the whole job.
        tp: The degree of tensor parallelism.
        pp: The number of pipeline stages. What it and `tp` leave is the degree of data parallelism.
        order: The axes, beginning with the one whose ranks are adjacent.

    Attributes:
        tp: The ranks that split each layer's tensors with this one.
        dp: The ranks that hold the same part of the model, and see other data.
        pp: The stages of this rank's pipeline.
    """

    def __init__(
        self, group: Group = None, *, tp: int = 1, pp: int = 1, order: str = "tp-dp-pp"
    ) -> None:
        # DataParallel asks for SHARP itself, when it knows that the model is on a GPU.
        groups = TensorCommunicator.of(group).native.create_grid(tp, pp, order)
        self.tp, self.dp, self.pp = map(TensorCommunicator, groups)
        self._group, self._order = process_group_of(group), order
        self._meshes: dict[str, DeviceMesh] = {}

    def device_mesh(self, device_type: str = "cpu") -> DeviceMesh:
        """Returns the grid as a mesh with the dimensions "tp", "dp" and "pp".

        The first call for a device type is collective for the whole job.

        Args:
            device_type: The mesh's device type, such as "cpu" or "cuda".
        """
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
        """Returns one of this rank's groups as a process group. The first call is collective.

        Args:
            axis: "tp", "dp" or "pp".
        """
        return (next(iter(self._meshes.values()), None) or self.device_mesh()).get_group(axis)
