"""Data parallelism with the gradients in the library's buckets."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from fusecomm import _C
from fusecomm.error_feedback import State
from fusecomm.non_finite import NonFinite
from fusecomm.torch import _compat
from fusecomm.torch.backend import Sharp, sharp_mode
from fusecomm.torch.backend.communicator import Group, TensorCommunicator, process_group_of
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.tensors import abi_dtype
from fusecomm.torch.data_parallel import checkpointing, step_guard
from fusecomm.torch.data_parallel.join_hook import Follower
from fusecomm.torch.data_parallel.recovery import Recovery
from fusecomm.torch.data_parallel.reducer import Reducer
from fusecomm.torch.data_parallel.sync import SyncOptions, has_error_feedback

_DEFAULT_BUCKET_BYTES = 32 << 20


def _tensors_in(output: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Also those in dataclasses, distributions and other objects."""
    for leaf in _compat.tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif id(leaf) not in seen and not callable(leaf) and not isinstance(leaf, ModuleType):
            seen.add(id(leaf))
            yield from _tensors_in(list(getattr(leaf, "__dict__", {}).values()), seen)
            yield from _tensors_in(list(leaf.values()) if isinstance(leaf, Mapping) else [], seen)


def _connect(group: Group | str, sharp: int, device: torch.device) -> TensorCommunicator:
    if isinstance(group, str):
        raise refusal("a pickled model does not know its group; wrap its .module anew to train it")
    return TensorCommunicator.of(group, device, _C.Sharp(sharp))


class _WithSignatureOfModule:
    """Frameworks choose a batch's fields by the signature of `forward`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, model: Any, _: type) -> Callable[..., Any]:
        if model is None:
            return self._method
        bound: Any = functools.partial(self._method, model)
        if not torch.compiler.is_compiling():
            bound.__wrapped__, bound.__name__ = model.module.forward, "forward"
        return bound  # type: ignore[no-any-return]


# It shares no code with its base, by which checkpoints and frameworks know such a wrapper.
class DataParallel(DistributedDataParallel):
    """Averages gradients over a group's ranks while backward runs, like DistributedDataParallel.

    Creating it is collective, and copies rank 0's parameters and buffers to all. As under DDP,
    those named in the module's `_ddp_params_and_buffers_to_ignore` stay local.

    Args:
        module: The model. Its trainable parameters must be on one device.
        group: The ranks to average over: a process group of any backend, a mesh of one dimension,
            or a Grid's group. By default, the whole job.
        bucket_size: The most bytes that one collective averages, which is 32 MiB by default, or
            "auto" to choose by timing.
        first_bucket_size: A smaller bound for the first bucket, so that it starts sooner.
        wire_dtype: The type in which float32 gradients travel. torch.bfloat16 and torch.float16
            halve the traffic. torch.int8 quarters it, and is used only between hosts.
        accumulate_in_float32: 16-bit gradients are summed and averaged in float32, then rounded.
        broadcast_buffers: Whether all ranks follow rank 0's buffers. Otherwise they stay local.
        sharp: Whether to reduce in the InfiniBand switch: "off", "auto" or "require". By default,
            the variable FUSECOMM_SHARP says.
        find_non_finite: Finds out who made an average infinite or NaN; see `non_finite`.
        survive: A loop over steps() goes on when ranks die, and takes in new ones.
        error_feedback: With torch.int8, what rounding has lost is added to the next step.

    Attributes:
        module: The model that was wrapped.
    """

    # What `survive` makes of a model. The package sets it, since recovery builds on this class.
    recovery_type: ClassVar[Callable[["DataParallel"], Recovery]]
    reducer: Reducer  # type: ignore[assignment]
    # What frameworks ask of DDP.
    find_unused_parameters, static_graph = True, False

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def __init__(
        self,
        module: torch.nn.Module,
        group: Group = None,
        *,
        bucket_size: int | Literal["auto"] = _DEFAULT_BUCKET_BYTES,
        first_bucket_size: int = 0,
        wire_dtype: torch.dtype = torch.float32,
        accumulate_in_float32: bool = False,
        broadcast_buffers: bool = True,
        sharp: Sharp | None = None,
        find_non_finite: bool = False,
        survive: bool = False,
        error_feedback: bool = True,
    ) -> None:
        torch.nn.Module.__init__(self)
        if bucket_size != "auto" and (isinstance(bucket_size, str) or bucket_size < 1):
            raise ValueError(
                f'bucket_size is {bucket_size!r}; it must be at least 1 byte, or "auto"'
            )
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self._group: Group | str = group
        self._sharp = _C.Sharp.DATA_PARALLEL if sharp is None else sharp_mode(sharp)
        self._tunes = bucket_size == "auto"
        self._options: SyncOptions = {
            "bucket_bytes": _DEFAULT_BUCKET_BYTES if bucket_size == "auto" else bucket_size,
            "first_bucket_bytes": first_bucket_size,
            "wire_dtype": _C.DType.INT8 if wire_dtype == torch.int8 else abi_dtype(wire_dtype),
            "no_error_feedback": not error_feedback,
            "accumulate_in_float32": bool(accumulate_in_float32),
            "find_non_finite": bool(find_non_finite),
        }
        self._attach()
        self.reducer.start()
        if survive:
            self.reducer.recovery = DataParallel.recovery_type(self)

    def _attach(self) -> None:
        step_guard.install()
        if has_error_feedback(self._options):
            checkpointing.keep_error_feedback()
        connect = functools.partial(_connect, self._group, self._sharp)
        self.reducer = Reducer(
            self.module, connect, self._options, self._tunes, self.broadcast_buffers
        )
        Joinable.__init__(self)
        self.parameters_to_ignore = self.reducer.replicated.ignored

    def communicator(self) -> TensorCommunicator:
        """Returns the wrapper's own communicator, which has the ranks of its group."""
        return self.reducer.comm

    @property
    def require_backward_grad_sync(self) -> bool:
        return self.reducer.is_enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, wanted: bool) -> None:
        self.reducer.is_enabled = wanted

    @property
    def collectives(self) -> int:
        """How many collectives it has started for gradients and parameters."""
        return self.reducer.buckets.collectives

    @property
    def non_finite(self) -> NonFinite | None:
        """With `find_non_finite`: who made the last average infinite or NaN, or None."""
        if not self._options.get("find_non_finite"):
            raise ValueError("wrap the model with find_non_finite=True")
        return self.reducer.non_finite

    def error_feedback_state(self) -> State:
        """Returns this rank's share of what int8's rounding has lost. Call it between steps.

        An optimizer's state_dict() includes it too.
        """
        return self.reducer.buckets.residuals()

    def load_error_feedback_state(self, state: State | Sequence[State]) -> None:
        """Restores what int8's rounding had lost.

        Args:
            state: This rank's own error_feedback_state(). If the ranks are now placed on hosts in
                another way, a list of all ranks'.
        """
        self.reducer.buckets.load_residuals([state] if isinstance(state, Mapping) else list(state))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which gradients only accumulate, without communication.

        Put both the forward and the backward pass inside. The next pass outside averages the sum.
        """
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @_compat.not_compiled
    def average_gradients(self) -> None:
        """Averages gradients that were set by hand, or accumulated under no_sync(). Collective."""
        self.reducer.average()

    def set_token_count(self, tokens: float) -> None:
        """Makes the next average one over tokens, for a loss that is a **sum** over its tokens.

        The sum of the ranks' gradients is then divided by the total of their tokens, instead of by
        the number of ranks. All ranks must call it before that backward pass. The `tokens` of
        Pipeline.train() have the same purpose, but go with a loss that is a mean.

        Args:
            tokens: The number of tokens behind this rank's gradients, including those of passes
                that were accumulated under no_sync().
        """
        if not 0 <= float(tokens) < float("inf"):
            raise ValueError(f"the token count is {tokens}")
        self.reducer.tokens = float(tokens)

    @_WithSignatureOfModule
    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the model. The backward pass through its result averages the gradients.

        Args:
            *arguments: Passed to the model.
            **keywords: Passed to the model.
        """
        if self.reducer.is_run_by_pipeline or not torch.is_grad_enabled():
            return self.module(*arguments, **keywords)
        self.prepare_for_forward()
        output = self.module(*arguments, **keywords)
        self.prepare_for_backward(output)
        return output

    @_compat.not_compiled
    def prepare_for_forward(self) -> None:
        self.reducer.replicated.has_buffers = self.broadcast_buffers
        self.reducer.prepare()

    @_compat.not_compiled
    def prepare_for_backward(self, output: Any) -> None:
        reducer, averages = weakref.ref(self.reducer), self.require_backward_grad_sync

        @_compat.not_compiled
        def on_gradient(_: torch.Tensor) -> None:
            if (alive := reducer()) is not None:
                alive.check_accumulated()
                if averages:
                    alive.on_output_gradient()

        # A view that is changed in place leaves the graph, but its base does not.
        tensors = [
            each for one in _tensors_in(output, set()) for each in (one, _compat.base_of(one))
        ]
        computed = [each for each in tensors if each is not None and each.grad_fn is not None]
        for tensor in computed:
            tensor.register_hook(torch.utils.hooks.unserializable_hook(on_gradient))
        self.reducer.averages_next_backward = averages and not computed

    # ---- With survive=True. ----

    def steps(
        self,
        stop: int | Callable[[], bool],
        *state: Any,
        start: int = 0,
        min_ranks: int = 1,
        wait_seconds: float = 0,
        commit_every: int | None = None,
    ) -> Iterator[tuple[int, int, int]]:
        """With `survive=True`, counts the steps of a loop that goes on when ranks die. Collective.

        Args:
            stop: The step to stop before, or a function that says whether to stop.
            *state: What is rolled back beside the model: the optimizers, and anything else with
                state_dict() and load_state_dict().
            start: The number of the first step.
            min_ranks: With at least so many ranks left, the job goes on without a replacement.
            wait_seconds: As for restartable().
            commit_every: The steps between two copies of the state. By default it is chosen so that
                copying takes about 2% of the time.

        Yields:
            The step's number, this process's rank, and the number of ranks.
        """
        return self.reducer.recovery.steps(
            stop,
            self,
            *state,
            start=start,
            min_ranks=min_ranks,
            wait_seconds=wait_seconds,
            commit_every=commit_every,
        )

    @property
    def is_step_dropped(self) -> bool:
        """Whether a rank was lost in this turn of the loop, which will then be undone."""
        return self.reducer.recovery.is_step_dropped

    def register_comm_hook(self, *_: Any, **__: Any) -> None:
        raise refusal(
            "DataParallel has no comm hooks; use wire_dtype, or DistributedDataParallel on the "
            "fusecomm backend"
        )

    # ---- Copies are local, and connect when they first train. ----

    def __getstate__(self) -> dict[str, Any]:
        state = torch.nn.Module.__getstate__(self)
        kept = {key: state[key] for key in state.keys() - {"reducer", "_join_config"}}
        is_world = self._group is None or self._group is dist.group.WORLD
        return kept | {"_group": None if is_world else "unknown"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        # The name under which DDP stores it depends on PyTorch's release.
        self.broadcast_buffers = state.get(
            "forward_sync_buffers", state.get("broadcast_buffers", True)
        )
        self._attach()

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel":
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo) | {"_group": self._group})
        return twin

    # ---- For Join. ----

    def join_hook(self, **keywords: Any) -> JoinHook:
        if self.reducer.recovery.survives:
            raise refusal("Join cannot be used with survive=True")
        return Follower(self, keywords.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        return self.reducer.buckets.device()

    @property
    def process_group(self) -> dist.ProcessGroup | None:  # type: ignore[override]
        """None if the group is a Grid's."""
        return None if isinstance(self._group, str) else process_group_of(self._group)

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        if self.process_group is None:
            raise refusal("Join needs a model that was wrapped with a process group or a mesh")
        return self.process_group
