from collections.abc import Callable, Sequence
import enum
from typing import Any


def version() -> str: ...

def set_error_type(type: type) -> None:
    """Failures raise `type(message, status)`."""

class DType(enum.IntEnum):
    FLOAT32 = 0

    FLOAT64 = 1

    FLOAT16 = 2

    BFLOAT16 = 3

    INT8 = 4

    UINT8 = 5

    INT16 = 6

    INT32 = 7

    INT64 = 8

    BOOL = 9

    UINT16 = 10

    UINT32 = 11

    UINT64 = 12

    COMPLEX64 = 15

    COMPLEX128 = 16

class Op(enum.Enum):
    SUM = 0

    AVG = 1

    MIN = 2

    MAX = 3

    PROD = 4

    BAND = 5

    BOR = 6

    BXOR = 7

class Comm:
    def all_reduce(self, source: int, out: int, count: int, dtype: DType, op: Op, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def reduce(self, source: int, out: int, count: int, dtype: DType, op: Op, root: int, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def reduce_scatter(self, source: int, out: int, count: int, dtype: DType, op: Op, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def reduce_scatterv(self, source: int, out: int, counts: Sequence[int], dtype: DType, op: Op, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def all_gather(self, source: int, out: int, count: int, dtype: DType, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def all_gatherv(self, source: int, out: int, counts: Sequence[int], dtype: DType, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def broadcast(self, source: int, out: int, count: int, dtype: DType, root: int, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def gather(self, source: int, out: int, count: int, dtype: DType, root: int, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def scatter(self, source: int, out: int, count: int, dtype: DType, root: int, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def alltoall(self, source: int, out: int, count: int, dtype: DType, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def alltoallv(self, source: int, send_counts: Sequence[int], out: int, recv_counts: Sequence[int], dtype: DType, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def barrier(self, async_op: bool = False, options: CallOptions | None = None) -> Request | None: ...

    def send(self, data: int, count: int, dtype: DType, peer: int, tag: int, async_op: bool) -> Request | None: ...

    def recv(self, data: int, count: int, receipt: Receipt, peer: int, tag: int, allow_shorter: bool, async_op: bool) -> Request | None: ...

    def try_all_reduce(self, arg0: object, arg1: Op, /) -> bool:
        """
        In place and blocking. False, with no effect, unless the array is dense, writable and of a common dtype.
        """

    @staticmethod
    def create(timeout: float, log: int, store: object | None = None, rank: int = 0, size: int = 0, gpu: int | None = None, sharp: Sharp = Sharp.DEFAULT, reproducible: bool = False, rendezvous: str = '') -> Comm:
        """`log` is a file descriptor."""

    @staticmethod
    def borrow(capsule: object, owner: object) -> Comm: ...

    def release(self) -> object:
        """A capsule, whose receiver must destroy it."""

    def close(self, patience: float) -> None: ...

    def abort(self, reason: str) -> None: ...

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def split(self, colour: int, key: int, gpu: int | None = None, sharp: Sharp = Sharp.DEFAULT) -> Comm | None: ...

    def create_group(self, ranks: Sequence[int], timeout: float = 0.0, gpu: int | None = None, sharp: Sharp = Sharp.DEFAULT, reproducible: bool = False) -> Comm: ...

    def create_grid(self, tp: int, pp: int, order: str) -> tuple[Comm, Comm, Comm]:
        """The tp, dp and pp groups."""

    @staticmethod
    def join(plan: str, timeout: float, log: int, gpu: int | None) -> Comm: ...

    def abort_with_groups(self, reason: str) -> None: ...

    def original_ranks(self) -> list[int]: ...

    def shrink(self, wait_seconds: float, timeout: float = 0.0) -> Comm: ...

    def grow(self, listener: Listener | None, wait_seconds: float) -> Comm | None: ...

    @property
    def hosts(self) -> int: ...

    @property
    def host(self) -> int: ...

    @property
    def local_rank(self) -> int: ...

    def last_calls(self) -> str: ...

    def counters(self) -> dict[str, Any]: ...

    def sharp_status(self) -> dict[str, Any]: ...

class Request:
    def wait(self) -> None:
        """It ends the handle."""

    def wait_for(self, seconds: float) -> bool:
        """Whether it has completed."""

    def has_ended(self) -> bool:
        """Never blocks or raises."""

    def stream_wait(self, stream: int) -> None: ...

    def lend(self) -> object: ...

def wait_all(requests: Sequence[Request]) -> None:
    """The first failure ends the wait, and all handles."""

class CallOptions:
    def __init__(self, label: str, stream: int | None = None, timeout: float = 0.0) -> None: ...

class Receipt:
    def __init__(self, dtype: DType) -> None:
        """It must live until its recv has ended."""

    @property
    def source(self) -> int: ...

    @property
    def count(self) -> int: ...

class Sharp(enum.IntEnum):
    DEFAULT = 0

    OFF = 1

    AUTO = 2

    REQUIRE = 3

    DATA_PARALLEL = 4

class Snapshots:
    def __init__(self) -> None: ...

    def add(self, index: int, data: int, size: int) -> None: ...

    def commit(self, comm: Comm) -> None: ...

    def recover(self, comm: Comm) -> None: ...

    def info(self, comm: Comm) -> tuple[int, int, int]:
        """
        The last commit's ranks, the caller's rank then, and the bytes that it holds.
        """

    def block_count(self, rank: int) -> int: ...

    def block(self, rank: int, index: int) -> tuple[int, int]:
        """Its size and its fingerprint."""

    def read(self, comm: Comm, wishes: Sequence[tuple[int, int, int]]) -> None:
        """Each has a rank, an index and an address."""

def give_up() -> None: ...

class Listener:
    def __init__(self, plan: str) -> None: ...

    def has_joiner(self) -> bool: ...

def offer_profiler() -> None: ...

def gpu_check(gpu: int) -> int:
    """
    Raises a failure with work on that GPU. Returns the address of its flag, or 0.
    """

class LocalMemory:
    def __init__(self, comm: Comm, size: int) -> None: ...

    @property
    def address(self) -> int: ...

class SecondMapping:
    def __init__(self, address: int, size: int, owner: object) -> None: ...

    @property
    def address(self) -> int: ...

    def make_private(self) -> None: ...

def checksum(address: int, size: int) -> int: ...

def exports_writable(exporter: object) -> bool:
    """Whether DLPack gives its memory without marking it read-only."""

class Sync:
    def __init__(self, comm: Comm, tensors: Sequence[tuple[str, int, DType]], *, bucket_bytes: int, first_bucket_bytes: int = 0, sum: bool = False, sum_micro_batches: bool = False, wire_dtype: DType = DType.FLOAT32, no_error_feedback: bool = False, accumulate_in_float32: bool = False, find_non_finite: bool = False, sharding: int = 0, whole_tensors: bool = False, parameters_only: bool = False, stream: int | None = None) -> None: ...

    @property
    def buckets(self) -> int: ...

    @property
    def collectives(self) -> int: ...

    def bucket_of(self, tensor: int) -> int: ...

    def view(self, tensor: int) -> int: ...

    def parameter_view(self, tensor: int) -> int: ...

    def mark_ready(self, tensor: int) -> None: ...

    def mark_stale(self, tensor: int) -> None: ...

    def add(self, tensor: int, gradient: int) -> None: ...

    def set_stream(self, stream: int) -> None: ...

    def set_micro_batches(self, count: int) -> None: ...

    def set_token_count(self, tokens: float) -> None: ...

    def flush(self) -> None: ...

    def finish(self) -> None: ...

    def cancel(self) -> None: ...

    def gather_parameters(self) -> None: ...

    def bucket_request(self, bucket: int) -> Request | None: ...

    def parameter_request(self, bucket: int) -> Request | None: ...

    def unused(self) -> tuple[list[int], list[int]]:
        """The tensors that no rank has produced, and those that are stale."""

    def non_finite(self) -> tuple[int, int, str] | None:
        """The rank, the tensor and the message."""

    def norm(self) -> float: ...

    def shard(self, tensor: int) -> tuple[int, int, int, int]:
        """
        Its start and count, and the addresses of its parameter and its gradient.
        """

    def get_residuals(self, tensor: int, of_partial: int, of_sum: int) -> None: ...

    def set_residuals(self, tensor: int, of_partial: int, of_sum: int) -> None: ...

    def rebuild(self, tune: bool) -> Sync: ...

    def move(self, comm: Comm) -> Sync: ...

def accumulate(gradient: int, sum: int, count: int, dtype: DType, is_first: bool, gpu: int | None, stream: int | None) -> None: ...

class Schedule(enum.Enum):
    ONE_F_ONE_B = 0

    AFAB = 1

    ZB_H1 = 2

    ZB_V = 3

class Turn:
    @property
    def micro_batch(self) -> int: ...

    @property
    def chunk(self) -> int: ...

    @property
    def part(self) -> int: ...

    def input(self) -> tuple[int, bytes]:
        """Its address and its description."""

    def output(self, size: int, description: str) -> int:
        """Allocates it, and returns its address."""

    def set_loss(self, loss: float, weight: float) -> None: ...

class Runner:
    def __init__(self, comm: Comm, schedule: Schedule, *, micro_batches: int, chunks: int, contiguous: int, tied: bool, overlap: bool, batch: bool, stream: int | None) -> None: ...

    def set_micro_batches(self, count: int) -> None: ...

    def train(self, forward: Callable[[Turn], None], backward: Callable[[Turn], None], backward_weights: Callable[[Turn], None], end_of_backward: Callable[[], None], syncs: Sequence[Sync | None]) -> float:
        """`syncs` has an item for each chunk, or is empty."""

    def evaluate(self, forward: Callable[[Turn], None]) -> float: ...

    def sum_tied(self, gradient: int, count: int, dtype: DType, produced: bool) -> bool: ...

def parts_of(schedule: Schedule, stage: int, stages: int, chunks: int) -> list[int]: ...

def relay_loss(comm: Comm, loss: float, evaluation: bool) -> float: ...

class Axis(enum.Enum):
    TP = 0

    DP = 1

    PP = 2

    SHARDING = 3

    REPLICA = 4

def solve_batch(question: dict[str, Any]) -> dict[str, Any]: ...

def grid_ranks(axis: Axis, rank: int, world_size: int, tp: int, pp: int, sharding: int, order: str) -> list[int]: ...
