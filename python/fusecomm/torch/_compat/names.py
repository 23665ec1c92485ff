"""PyTorch's private names."""

import functools
import operator
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusecomm.torch._compat.lookup import find, unless_renamed

_Function = TypeVar("_Function", bound=Callable[..., Any])

# ---- Autograd. ----

current_backward_pass = find("_C._current_graph_task_id")  # -1 outside any.
accumulates_gradients = find("autograd._is_checkpoint_valid")  # Not so in autograd.grad().
call_after_backward = find("autograd.Variable._execution_engine.queue_callback")
_run_backward = find("autograd.graph._engine_run_backward")
can_split_backward = hasattr(torch.autograd.graph, "_engine_run_backward")


def backward_from_edges(edges: Sequence[Any], gradients: Sequence[torch.Tensor]) -> None:
    """Unlike torch.autograd.backward(), this undoes broadcasting, as it does between nodes."""
    _run_backward(edges, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True)


def has_several_hooks_after_accumulating(parameter: torch.Tensor) -> bool:
    hooks = getattr(parameter, "_post_accumulate_grad_hooks", None)
    return hooks is None or len(hooks) > 1


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_backward_hooks", True))


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def unpacks_through_hooks(node: Any) -> bool:
    """As under a checkpoint, where each backward pass then runs the forward pass again."""
    for name in _saved_fields(node.__class__):
        saved = getattr(node, name)
        for each in saved if isinstance(saved, tuple) else (saved,):
            if each is not None and getattr(each, "unpack_hook", True):
                return True
    return False


def may_be_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", True)


def not_compiled(function: _Function) -> _Function:
    """As torch.compiler.disable, which would import Dynamo at once."""
    return find("_disable_dynamo", torch.compiler.disable)(function)  # type: ignore[no-any-return]


# ---- Tensors and modules. ----

no_torch_function = find("_C._disabled_torch_function_impl")
without_subclasses = find("_C.DisableTorchFunctionSubclass")
make_wrapper_subclass = find("Tensor._make_wrapper_subclass")
tree_leaves = find("utils._pytree.tree_leaves")
tree_map_only = find("utils._pytree.tree_map_only")
identity_of = operator.attrgetter("_cdata")  # It changes in torch.utils.swap_tensors().
version_of = operator.attrgetter("_version")
base_of = operator.attrgetter("_base")
flatten = find(
    "_C._nn.flatten_dense_tensors", lambda tensors: torch.cat([t.reshape(-1) for t in tensors])
)
copy_each = find("_foreach_copy_", lambda to, of: list(map(torch.Tensor.copy_, to, of)))
convert = find("ops.aten._to_copy.default")
_use_count = find("_C._storage_Use_Count", lambda _: 4)
USES_WITHOUT_ALIASES = 2  # Of a storage: its tensor, and the object that alias_count() has made.


def alias_count(tensor: torch.Tensor) -> int:
    """How many other tensors share its storage. Two, if PyTorch cannot tell."""
    storage = tensor.untyped_storage()
    return int(_use_count(storage._cdata)) - USES_WITHOUT_ALIASES


def names_that_ddp_ignores(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def tensors_of(module: torch.nn.Module, kind: str) -> list[torch.Tensor]:
    """All "parameters" or "buffers", several times as fast as by name. Shared ones may repeat."""
    modules, seen, field = [module], {id(module)}, f"_{kind}"
    tensors: list[torch.Tensor | None] = []
    for each in modules:
        tensors += getattr(each, field).values()
        for inner in each._modules.values():
            if inner is not None and id(inner) not in seen:
                seen.add(id(inner))
                modules.append(inner)
    return [each for each in tensors if each is not None]


def add_forward_pre_hook_once(module: torch.nn.Module, hook: Callable[..., None]) -> None:
    if hook not in getattr(module, "_forward_pre_hooks", {}).values():
        module.register_forward_pre_hook(hook)


def pybind_definitions() -> dict[str, str]:
    """What an extension must be compiled with to share PyTorch's types."""
    names = (f"PYBIND11_{each}" for each in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"))
    return {name: value for name in names if (value := getattr(torch._C, f"_{name}", None))}


# ---- torch.distributed. ----

join_config = operator.attrgetter("_join_config")


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """One for each type of device, from under the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = (group._get_backend(device) for device in group._device_types)
    return [getattr(each, "wrapped_pg", each) for each in backends]


def timeout_of(options: Any) -> timedelta:
    return options._timeout  # type: ignore[no-any-return]


def state_with_timeout(options: Any) -> tuple[None, dict[str, timedelta]]:
    """For __reduce__()."""
    return None, {"_timeout": options._timeout}


def is_backend_options(options: object) -> bool:
    return isinstance(options, torch._C._distributed_c10d.Backend.Options)


def global_ranks_of(group: dist.ProcessGroup) -> list[int] | None:
    """None for a group that PyTorch has not registered."""
    numbers = dist.distributed_c10d._world.pg_group_ranks.get(group)
    return None if numbers is None else sorted(numbers, key=numbers.__getitem__)


def set_global_ranks(group: dist.ProcessGroup, ranks: Sequence[int]) -> None:
    dist.distributed_c10d._world.pg_group_ranks[group] = {each: i for i, each in enumerate(ranks)}


def process_groups() -> list[dist.ProcessGroup]:
    """Those that this rank is a member of."""
    return list(dist.distributed_c10d._world.pg_map)


def forget_process_groups() -> None:
    """Empties the caches that would hand out the meshes and ranks of groups that are destroyed."""
    with unless_renamed():
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
    with unless_renamed():
        from torch.distributed.tensor import _redistribute

        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def holds_unreduced_gradients(module: torch.nn.Module) -> bool:
    """Whether it is a module of FSDP2's that has accumulated gradients out of our sight."""
    if not hasattr(module, "_get_fsdp_state"):
        return False
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(
        group._partial_reduce_output is not None
        or each.unsharded_accumulated_grad is not None
        or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        for each in group.fsdp_params
    )
