"""Every private name of PyTorch that the package uses, and every patch that it makes.

Importing this changes nothing, and works whichever of those names is missing. Where a name only
makes things faster, there is a fallback. For the others, the feature that needs it says so.
"""

import contextlib
import functools
import importlib.util
import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusecomm.errors import Error

_Function = TypeVar("_Function", bound=Callable[..., Any])
_CPU = torch.device("cpu")


def _find(name: str, fallback: Callable[..., Any] | None = None) -> Any:
    def missing(*_: Any, **__: Any) -> Any:
        raise Error(
            f"this needs torch.{name}, which PyTorch {torch.__version__} lacks; upgrade fusecomm",
            "unsupported",
        )

    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return fallback or missing


# ---- Autograd. ----

current_backward_pass = _find("_C._current_graph_task_id")  # -1 outside any.
accumulates_gradients = _find("autograd._is_checkpoint_valid")  # Not so in autograd.grad().
call_after_backward = _find("autograd.Variable._execution_engine.queue_callback")
_run_backward = _find("autograd.graph._engine_run_backward")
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
    return _find("_disable_dynamo", torch.compiler.disable)(function)  # type: ignore[no-any-return]


# ---- Tensors and modules. ----

no_torch_function = _find("_C._disabled_torch_function_impl")
without_subclasses = _find("_C.DisableTorchFunctionSubclass")
make_wrapper_subclass = _find("Tensor._make_wrapper_subclass")
tree_leaves = _find("utils._pytree.tree_leaves")
tree_map_only = _find("utils._pytree.tree_map_only")
identity_of = operator.attrgetter("_cdata")  # It changes in torch.utils.swap_tensors().
version_of = operator.attrgetter("_version")
base_of = operator.attrgetter("_base")
flatten = _find(
    "_C._nn.flatten_dense_tensors", lambda tensors: torch.cat([t.reshape(-1) for t in tensors])
)
copy_each = _find("_foreach_copy_", lambda to, of: list(map(torch.Tensor.copy_, to, of)))
convert = _find("ops.aten._to_copy.default")
_use_count = _find("_C._storage_Use_Count", lambda _: 4)


def alias_count(tensor: torch.Tensor) -> int:
    """How many other tensors share its storage. Two, if PyTorch cannot tell."""
    storage = tensor.untyped_storage()
    return int(_use_count(storage._cdata)) - 2


def names_that_ddp_ignores(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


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
    with _unless_renamed():
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
    with _unless_renamed():
        from torch.distributed.tensor import _redistribute

        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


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


# ---- Patches. ----


class _AfterImport:
    def __init__(self, name: str, patch: Callable[[], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name:
            return None
        self._name = ""
        spec: Any = importlib.util.find_spec(name)
        self._name = name  # Its caller may only be looking.
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._patch())
        return spec


def _once_imported(name: str, patch: Callable[[], None]) -> None:
    """Some modules take a second to import, which only their users should pay."""
    if name in sys.modules:
        return patch()
    sys.meta_path.insert(0, _AfterImport(name, patch))


def _allocates_for(group: Any, device_type: str) -> bool:
    if device_type != "cpu" or _CPU not in getattr(group, "_device_types", ()):
        return False
    return hasattr(group._get_backend(_CPU), "communicator")


def _asking_ddp(method: Callable[..., Any], makes_buckets: Callable[[Any], bool]) -> Any:
    # DDP reads it whenever it makes buckets. Left set, it would change other backends too.
    variable = "DDP_DISABLE_COMM_MEM"

    @functools.wraps(method)
    def asking(ddp: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (
            not makes_buckets(ddp)
            or variable in os.environ
            or not _allocates_for(ddp.process_group, ddp.device_type)
        ):
            return method(ddp, *arguments, **keywords)
        os.environ[variable] = "0"
        try:
            return method(ddp, *arguments, **keywords)
        finally:
            os.environ.pop(variable, None)

    return asking


def _may_rebuild(ddp: Any) -> bool:
    will = ddp.static_graph or not ddp.find_unused_parameters
    has = getattr(ddp, "_has_rebuilt_buckets", True)
    return will and not has and not torch.compiler.is_compiling()


@contextlib.contextmanager
def _unless_renamed() -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        yield


@_unless_renamed()
def _patch_fsdp_allocation() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    groups: Any = _fsdp_param_group.FSDPParamGroup
    lazy_init, choose = groups.lazy_init, groups.set_allocate_memory_from_process_group
    defaults = _fsdp_collectives.DefaultAllGather, _fsdp_collectives.DefaultReduceScatter

    @functools.wraps(choose)
    def noting_choice(self: Any, enable: bool) -> None:
        self._user_chose_memory = True
        choose(self, enable)

    @functools.wraps(lazy_init)
    def asking(self: Any) -> None:
        lazy_init(self)
        with _unless_renamed():
            if (
                (type(self._all_gather_comm), type(self._reduce_scatter_comm)) == defaults
                and not hasattr(self, "_user_chose_memory")
                and _allocates_for(self.mesh_info.shard_process_group, self.device.type)
            ):
                choose(self, True)

    groups.lazy_init, groups.set_allocate_memory_from_process_group = asking, noting_choice


@functools.cache
def allocate_from_our_groups() -> None:
    """Has DDP and FSDP2 take their buffers from the backend, whose memory is reduced in place.

    Both can, but only on request. The request is made for CPU models on this backend alone, and not
    where the user has decided.
    """
    _once_imported("torch.distributed.fsdp", _patch_fsdp_allocation)
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    with _unless_renamed():
        ddp._ddp_init_helper = _asking_ddp(ddp._ddp_init_helper, lambda _: True)
        ddp._pre_forward = _asking_ddp(ddp._pre_forward, _may_rebuild)


@functools.cache
def allow_monitored_barrier() -> None:
    """Before 2.14, PyTorch refuses it for every backend but Gloo."""
    if torch.__version__ >= "2.14.0.dev0":
        return
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        if dist.get_rank(group) < 0 or dist.get_backend(group) != "fusecomm":
            return original(group, timeout, wait_all_ranks)  # type: ignore[no-any-return]
        if not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout or 0)
        group = group or dist.group.WORLD
        group.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = monitored_barrier


Place = tuple[dist.Store, int, int]  # With a rank and a size.


def take_over_start_up(
    known_place: Callable[[int, int], Place | None],
    on_default_group: Callable[[Place, str, timedelta], Place],
) -> Callable[[], None]:
    """init_process_group() has no rendezvous if there is a `known_place`, which gets its rank and
    size. It then makes its group where `on_default_group` says. Returns what undoes this."""
    c10d: Any = dist.distributed_c10d
    rendezvous, create = c10d.rendezvous, c10d._new_process_group_helper

    def meeting(url: str, rank: int = -1, size: int = -1, **named: Any) -> Any:
        place = known_place(rank, size)
        return rendezvous(url, rank, size, **named) if place is None else iter([place])

    def creating(
        size: int, rank: int, ranks: Any, backend: str, store: Any, *rest: Any, **named: Any
    ) -> Any:
        if not dist.is_initialized():
            store, rank, size = on_default_group((store, rank, size), backend, named["timeout"])
        return create(size, rank, ranks, backend, store, *rest, **named)

    def undo() -> None:
        c10d.rendezvous, c10d._new_process_group_helper = rendezvous, create

    c10d.rendezvous, c10d._new_process_group_helper = meeting, creating
    return undo


def around_all_reduce(
    wrapper: Callable[[dist.ProcessGroup, torch.Tensor, bool, Callable[[], Any]], Any],
) -> Callable[[], None]:
    """`wrapper` gets the group, the tensor, whether the call is asynchronous, and what starts it.
    Returns what undoes this."""
    kind: Any = dist.ProcessGroup
    original = vars(kind)["allreduce"]

    def allreduce(group: Any, *arguments: Any, **keywords: Any) -> Any:
        start = functools.partial(original.__get__(group), *arguments, **keywords)
        match arguments:
            case [tensor], dist.AllreduceOptions() as options:  # As all_reduce() calls it.
                return wrapper(group, tensor, options.asyncOp, start)
        return start()

    def undo() -> None:
        if vars(kind)["allreduce"] is allreduce:
            kind.allreduce = original

    kind.allreduce = allreduce
    return undo


def replace_gloo_class(create: Callable[..., Any], is_replacement: Callable[[Any], bool]) -> None:
    """Every release makes its Gloo groups, as some programs do, by calling ProcessGroupGloo."""
    modules = dist, dist.distributed_c10d, torch._C._distributed_c10d
    original: Any = dist.distributed_c10d.ProcessGroupGloo

    class Replacing(type(original)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return create(*arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return is_replacement(instance) or isinstance(instance, original)

    replacement = Replacing(original.__name__, (original,), {"__module__": original.__module__})
    for module in modules:
        module.ProcessGroupGloo = replacement  # type: ignore[attr-defined]


def override_norm_for_clipping(norm_of: Callable[[Any, float], torch.Tensor | None]) -> None:
    """clip_grad_norm_() asks `norm_of` first, however it is imported. get_total_norm() does not."""
    original = _find("nn.utils.clip_grad._get_total_norm")
    original([])  # Without it, clipping would be wrong.

    @functools.wraps(original)
    def get_total_norm(
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *rest: Any,
        **named: Any,
    ) -> Any:
        norm = ask(tensors, float(norm_type)) if isinstance(tensors, list) else None
        if norm is None:
            return original(tensors, norm_type, error_if_nonfinite, *rest, **named)
        return original([norm], math.inf, error_if_nonfinite)

    ask = not_compiled(norm_of)
    torch.nn.utils.clip_grad._get_total_norm = get_total_norm


_StateFilter = Callable[[torch.optim.Optimizer, dict[str, Any]], dict[str, Any]]


def filter_optimizer_state(on_saving: _StateFilter, on_loading: _StateFilter) -> None:
    """PyTorch has such hooks only for one optimizer, which is not known before its first step."""
    kind: Any = torch.optim.Optimizer
    save, load = kind.state_dict, kind.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Any) -> Any:
        return on_saving(self, save(self))

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Any) -> Any:
        return load(self, on_loading(self, state_dict))

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict


def make_checkpoint_entries_optional(is_needed: Callable[[str], bool | None]) -> None:
    """torch.distributed.checkpoint loads exactly the entries that the state already has. For those
    of which `is_needed` has an opinion, it then loads the needed ones that the checkpoint has."""

    def drop(state: Any) -> None:
        for key, value in list(state.items()) if isinstance(state, dict) else ():
            if is_needed(str(key)) is not None:
                del state[key]
            for each in value if isinstance(value, list) else [value]:
                drop(each)

    def add(state: Any, path: Sequence[Any], stored: Any) -> None:
        for depth, name in enumerate(path[:-1], 2):
            if isinstance(state, dict):
                name = next((key for key in state if str(key) == name), name)
                if name not in state and (depth < len(path) or path[-3:-2] != ("state",)):
                    return  # The caller does not load that optimizer.
                state.setdefault(name, {})
            state = state[name]
        state[path[-1]] = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")

    def patch() -> None:
        from torch.distributed.checkpoint import DefaultLoadPlanner
        from torch.distributed.checkpoint import state_dict as conversions

        planner: Any = DefaultLoadPlanner
        set_up = planner.set_up_planner

        @functools.wraps(set_up)
        def set_up_planner(
            self: Any, state_dict: Any, metadata: Any = None, *rest: Any, **named: Any
        ) -> None:
            if isinstance(getattr(metadata, "planner_data", None), dict):
                drop(state_dict)
                for key, path in metadata.planner_data.items():
                    if is_needed(key):
                        add(state_dict, tuple(path), metadata.state_dict_metadata[key])
            set_up(self, state_dict, metadata, *rest, **named)

        planner.set_up_planner = set_up_planner
        with _unless_renamed():
            unflatten = conversions._unflatten_optim_state_dict

            @functools.wraps(unflatten)
            def with_optional_entries(optim: Any, state_dict: Any, *rest: Any, **named: Any) -> Any:
                nested: Any = unflatten(optim, state_dict, *rest, **named)
                for key in filter(is_needed, state_dict):
                    name, _, entry = key.removeprefix("state.").rpartition(".")
                    nested["state"].setdefault(name, {})[entry] = state_dict[key]
                return nested

            conversions._unflatten_optim_state_dict = with_optional_entries

    _once_imported("torch.distributed.checkpoint", patch)


@functools.cache
def stage_by_values(kind: Any) -> None:
    """With a FileSystemWriter, async_save() would copy a tensor of this kind into a whole one."""

    def convert_all(state: Any, other: Any, one: Callable[[Any, Any], Any]) -> Any:
        if isinstance(state, dict):
            return {key: convert_all(each, other[key], one) for key, each in state.items()}
        if isinstance(state, list):
            return [convert_all(*pair, one) for pair in zip(state, other, strict=True)]
        return one(state, other) if isinstance(state, kind) else other

    def patch() -> None:
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        stager: Any = BlockingAsyncStager
        stage = stager.stage

        @functools.wraps(stage)
        def staging(self: Any, state_dict: Any) -> Any:
            values = convert_all(state_dict, state_dict, lambda each, _: each.values)
            return convert_all(state_dict, stage(self, values), kind.holding)

        stager.stage = staging

    _once_imported("torch.distributed.checkpoint", patch)


def around_the_trainers_saving(
    context: Callable[[Any], contextlib.AbstractContextManager[None]],
) -> None:
    """All ranks of a transformers Trainer come to that method, but only one asks for the state."""

    @_unless_renamed()
    def patch() -> None:
        trainer = sys.modules["transformers.trainer"].Trainer
        save = trainer._save_optimizer_and_scheduler

        @functools.wraps(save)
        def saving(self: Any, *arguments: Any, **keywords: Any) -> Any:
            with context(self.optimizer):
                return save(self, *arguments, **keywords)

        trainer._save_optimizer_and_scheduler = saving

    _once_imported("transformers.trainer", patch)


def around_full_state_dicts(
    context: Callable[..., contextlib.AbstractContextManager[None]],
) -> None:
    """With full_state_dict=True, get_state_dict() is collective, and one rank's result is kept."""

    @_unless_renamed()
    def patch() -> None:
        from torch.distributed.checkpoint import state_dict as conversions

        get = conversions._get_optim_state_dict

        @functools.wraps(get)
        def getting(model: Any, optimizers: Any, info: Any) -> Any:
            if not info.full_state_dict:
                return get(model, optimizers, info)
            for each in optimizers:
                conversions._init_optim_state(each)
            with context(*optimizers):
                return get(model, optimizers, info)

        conversions._get_optim_state_dict = getting

    _once_imported("torch.distributed.checkpoint", patch)


def optimizers_of(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def let_accelerate_take_our_name(state_type: Any) -> None:
    """On CPUs, its PartialState refuses all backends but Gloo and MPI."""
    with _unless_renamed():
        choose = state_type._prepare_backend

        @functools.wraps(choose)
        def keeping_our_name(
            state: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
        ) -> Any:
            chosen, kind = choose(state, cpu, sagemaker_dp, backend)
            return "fusecomm" if backend == "fusecomm" and chosen == "gloo" else chosen, kind

        state_type._prepare_backend = keeping_our_name


def let_trainer_resume_from_state_alone(trainer: Any, folder: str) -> None:
    """The checkpoint in `folder` has no weights, optimizer or random generators."""

    def unless_ours(load: Any, path: str | None, *rest: Any) -> Any:
        return None if path == folder else load(path, *rest)

    for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state"):
        setattr(trainer, name, functools.partial(unless_ours, getattr(trainer, name)))


def reset_lightning_trainer(trainer: Any) -> None:
    """After an exception, so that it can fit again, with loaders for another number of ranks."""
    trainer._teardown()
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop.teardown()
        loop._combined_loader = None
    trainer.training, trainer.should_stop = True, False


def lightning_checkpoint(trainer: Any) -> dict[str, Any]:
    """Collective. What save_checkpoint() would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)  # type: ignore[no-any-return]
