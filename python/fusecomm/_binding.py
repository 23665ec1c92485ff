"""The C ABI for ctypes. python/generate_binding.py writes this from the headers."""

import ctypes as c

from fusecomm._structs import Sized

OK = 0
INVALID_ARGUMENT = 1
MISMATCH = 2
PEER_LOST = 3
TIMEOUT = 4
ABORTED = 5
OUT_OF_RESOURCES = 6
UNSUPPORTED = 7
SYSTEM_ERROR = 8
PENDING = 9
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
FLOAT8_E4M3 = 13
FLOAT8_E5M2 = 14
COMPLEX64 = 15
COMPLEX128 = 16
SUM = 0
AVG = 1
MIN = 2
MAX = 3
PROD = 4
BAND = 5
BOR = 6
BXOR = 7
HOST = 0
DEVICE = 1
class BatchQuestion(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("dp", c.c_int64), ("world_size", c.c_int64), ("tp", c.c_int64), ("pp", c.c_int64), ("global_batch", c.c_int64), ("global_batch_tokens", c.c_int64), ("micro_batch", c.c_int64), ("accumulation", c.c_int64), ("sequence_length", c.c_int64), ("dataset_samples", c.c_int64), ("dataset_tokens", c.c_int64), ("epochs", c.c_int64), ("token_budget", c.c_int64)]
class BatchAnswer(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("dp", c.c_int64), ("global_batch", c.c_int64), ("micro_batch", c.c_int64), ("accumulation", c.c_int64), ("global_batch_tokens", c.c_int64), ("steps_per_epoch", c.c_int64), ("iterations_per_epoch", c.c_int64), ("samples_left_per_epoch", c.c_int64), ("steps", c.c_int64), ("iterations", c.c_int64), ("tokens_left", c.c_int64), ("working", c.c_char_p)]
BACKEND_DEFAULT = 0
BACKEND_AUTO = 1
BACKEND_SHM = 2
BACKEND_UCX = 3
BACKEND_TCP = 4
StoreSet = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_char_p, c.c_void_p, c.c_size_t)
StoreGet = c.CFUNCTYPE(c.c_int64, c.c_void_p, c.c_char_p, c.c_void_p, c.c_size_t)
class Store(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("context", c.c_void_p), ("set", StoreSet), ("get", StoreGet)]
STORE_MISSING = -1
STORE_FAILED = -2
SHARP_DEFAULT = 0
SHARP_OFF = 1
SHARP_AUTO = 2
SHARP_REQUIRE = 3
SHARP_DATA_PARALLEL = 4
LOG_ERROR = 0
LOG_WARNING = 1
LOG_INFO = 2
class CommOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("rank", c.c_int32), ("world_size", c.c_int32), ("rendezvous", c.c_char_p), ("store", c.c_void_p), ("timeout_seconds", c.c_double), ("backend", c.c_int32), ("no_progress_thread", c.c_int32), ("host_name", c.c_char_p), ("secret", c.c_char_p), ("log", c.c_void_p), ("log_context", c.c_void_p), ("gpu", c.c_int32), ("sharp", c.c_int32), ("reproducible", c.c_int32), ("compare_gpu_calls", c.c_int32)]
class CommInfo(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("backend", c.c_char_p), ("hosts", c.c_int32), ("host", c.c_int32), ("local_rank", c.c_int32), ("local_size", c.c_int32), ("connections", c.c_int64), ("gpu", c.c_int32), ("reserved", c.c_int32)]
class AllocOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("memory", c.c_int32), ("reserved", c.c_int32)]
class CallOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("memory", c.c_int32), ("reserved", c.c_int32), ("stream", c.c_void_p), ("scale", c.c_double), ("label", c.c_char_p), ("timeout_seconds", c.c_double)]
ANY_SOURCE = -1
class Receipt(c.Structure):
    _fields_ = [("bytes", c.c_size_t), ("source", c.c_int)]
class Message(c.Structure):
    _fields_ = [("is_send", c.c_int32), ("peer", c.c_int32), ("tag", c.c_int64), ("data", c.c_void_p), ("count", c.c_size_t), ("dtype", c.c_int32), ("receipt", c.c_void_p)]
AXIS_TP = 0
AXIS_DP = 1
AXIS_PP = 2
AXIS_SHARDING = 3
AXIS_REPLICA = 4
class GridOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("tp", c.c_int32), ("dp", c.c_int32), ("pp", c.c_int32), ("sharding", c.c_int32), ("order", c.c_char_p), ("sharp", c.c_int32), ("reserved", c.c_int32)]
class Counters(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("collectives", c.c_uint64), ("collective_bytes", c.c_uint64), ("messages", c.c_uint64), ("message_bytes", c.c_uint64), ("fused_collectives", c.c_uint64), ("fused_tensors", c.c_uint64), ("fusion_ratio", c.c_double), ("slowest_rank_seconds", c.c_double), ("slowest_rank", c.c_int32), ("reserved", c.c_int32), ("network_bytes", c.c_uint64)]
NO = 0
YES = 1
UNKNOWN = 2
class SharpStatus(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("requested", c.c_int32), ("active", c.c_int32), ("nvls", c.c_int32), ("reserved", c.c_int32), ("in_switch", c.c_uint64), ("fallbacks", c.c_uint64), ("reason", c.c_char_p), ("reduce_scatter", c.c_int32), ("all_gather", c.c_int32), ("smallest_bytes", c.c_uint64), ("largest_bytes", c.c_uint64)]
class Tensor(c.Structure):
    _fields_ = [("name", c.c_char_p), ("count", c.c_size_t), ("dtype", c.c_int32)]
class SyncOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("bucket_bytes", c.c_size_t), ("first_bucket_bytes", c.c_size_t), ("sum", c.c_int32), ("bound", c.c_int32), ("scale", c.c_double), ("manual_start", c.c_int32), ("memory", c.c_int32), ("stream", c.c_void_p), ("micro_batches", c.c_int32), ("accumulate_in_float32", c.c_int32), ("wire_dtype", c.c_int32), ("sharding", c.c_int32), ("whole_tensors", c.c_int32), ("reserved", c.c_int32), ("sharding_comm", c.c_void_p), ("replica_comm", c.c_void_p), ("parameters_only", c.c_int64), ("find_non_finite", c.c_int64), ("no_error_feedback", c.c_int64)]
class BucketInfo(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("bytes", c.c_size_t), ("tensors", c.c_void_p), ("tensor_count", c.c_size_t), ("dtype", c.c_int32), ("reserved", c.c_int32)]
class NonFinite(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("found", c.c_int32), ("rank", c.c_int32), ("tensor", c.c_size_t), ("message", c.c_char_p)]
REBUILD_ORDER = 0
REBUILD_TUNE = 1
class Shard(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("start", c.c_size_t), ("count", c.c_size_t), ("gradient", c.c_void_p), ("parameter", c.c_void_p)]
SCHEDULE_1F1B = 0
SCHEDULE_ALL_FORWARD_ALL_BACKWARD = 1
SCHEDULE_ZB_H1 = 2
SCHEDULE_ZB_V = 3
class PipelineOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("schedule", c.c_int32), ("stages", c.c_int32), ("micro_batches", c.c_int32), ("chunks", c.c_int32), ("contiguous", c.c_int32), ("tied", c.c_int32), ("no_overlap", c.c_int32), ("batch", c.c_int32), ("memory", c.c_int32), ("reserved", c.c_int32), ("stream", c.c_void_p), ("dynamic_sizes", c.c_int64)]
class Step(c.Structure):
    _fields_ = [("forward", c.c_int32), ("micro_batch", c.c_int32), ("chunk", c.c_int32)]
PHASE_FORWARD = 0
PHASE_BACKWARD = 1
PHASE_INPUT_GRADIENT = 2
PHASE_WEIGHT_GRADIENT = 3
class Action(c.Structure):
    _fields_ = [("phase", c.c_int32), ("micro_batch", c.c_int32), ("chunk", c.c_int32), ("part", c.c_int32)]
class Forecast(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("step", c.c_double), ("bubble_fraction", c.c_double), ("exposed", c.c_double), ("peak_activations", c.c_int64)]
SEND_FORWARD = 0
RECV_FORWARD = 1
SEND_BACKWARD = 2
RECV_BACKWARD = 3
class Transfer(c.Structure):
    _fields_ = [("direction", c.c_int32), ("data", c.c_void_p), ("bytes", c.c_size_t)]
class Turn(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("micro_batch", c.c_int32), ("chunk", c.c_int32), ("part", c.c_int32), ("reserved", c.c_int32), ("input", c.c_void_p), ("input_bytes", c.c_size_t), ("output", c.c_void_p), ("output_bytes", c.c_size_t), ("forward_input", c.c_void_p), ("loss", c.c_double), ("loss_weight", c.c_double), ("input_description", c.c_void_p), ("input_description_bytes", c.c_size_t), ("output_description", c.c_void_p), ("output_description_bytes", c.c_size_t), ("error", c.c_char_p)]
PipelineWorkOutputBytes = c.CFUNCTYPE(c.c_size_t, c.c_void_p, c.c_int, c.c_int)
PipelineWorkForward = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)
PipelineWorkBackward = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)
PipelineWorkBackwardWeights = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)
class PipelineWork(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("context", c.c_void_p), ("output_bytes", PipelineWorkOutputBytes), ("forward", PipelineWorkForward), ("backward", PipelineWorkBackward), ("syncs", c.c_void_p), ("tied_gradient", c.c_void_p), ("tied_count", c.c_size_t), ("tied_dtype", c.c_int32), ("reserved", c.c_int32), ("backward_weights", PipelineWorkBackwardWeights)]
class QueueOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("bucket_bytes", c.c_size_t), ("memory", c.c_int32), ("reserved", c.c_int32), ("stream", c.c_void_p)]
class JoinOptions(Sized):
    _fields_ = [("struct_size", c.c_size_t), ("addresses", c.c_char_p), ("secret", c.c_char_p), ("plan", c.c_char_p)]
# The result of each, and then its parameters.
FUNCTIONS: dict[str, list[type | None]] = {
    "version": [c.c_char_p],
    "last_error": [c.c_char_p],
    "status_name": [c.c_char_p, c.c_int32],
    "dtype_bytes": [c.c_size_t, c.c_int32],
    "batch_solve": [c.c_int32, c.c_void_p, c.c_void_p],
    "log_to_descriptor": [None, c.c_int32, c.c_char_p, c.c_void_p],
    "comm_create": [c.c_int32, c.c_void_p, c.c_void_p],
    "comm_destroy": [c.c_int32, c.c_void_p],
    "comm_abort": [c.c_int32, c.c_void_p, c.c_char_p],
    "comm_shrink": [c.c_int32, c.c_void_p, c.c_double, c.c_void_p, c.c_void_p],
    "comm_open_gpu": [c.c_int32, c.c_void_p, c.c_int],
    "comm_rank": [c.c_int, c.c_void_p],
    "comm_size": [c.c_int, c.c_void_p],
    "comm_get_info": [c.c_int32, c.c_void_p, c.c_void_p],
    "comm_split": [c.c_int32, c.c_void_p, c.c_int, c.c_int, c.c_void_p, c.c_void_p],
    "comm_create_group": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "alloc": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "free": [c.c_int32, c.c_void_p, c.c_void_p],
    "alloc_local": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "free_local": [c.c_int32, c.c_void_p],
    "wait": [c.c_int32, c.c_void_p],
    "test": [c.c_int32, c.c_void_p, c.c_void_p],
    "wait_for": [c.c_int32, c.c_void_p, c.c_double],
    "wait_all": [c.c_int32, c.c_void_p, c.c_size_t],
    "wait_any": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "on_completion": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "stream_wait": [c.c_int32, c.c_void_p, c.c_void_p],
    "set_interrupt_check": [None, c.c_void_p, c.c_void_p],
    "request_release": [None, c.c_void_p],
    "all_reduce": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int32, c.c_void_p, c.c_void_p],
    "reduce": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int32, c.c_int, c.c_void_p, c.c_void_p],
    "reduce_scatter": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int32, c.c_void_p, c.c_void_p],
    "reduce_scatterv": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p, c.c_int32, c.c_int32, c.c_void_p, c.c_void_p],
    "all_gather": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_void_p, c.c_void_p],
    "all_gatherv": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p, c.c_int32, c.c_void_p, c.c_void_p],
    "broadcast": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int, c.c_void_p, c.c_void_p],
    "gather": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int, c.c_void_p, c.c_void_p],
    "scatter": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int, c.c_void_p, c.c_void_p],
    "alltoall": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_void_p, c.c_void_p],
    "alltoallv": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p, c.c_int32, c.c_void_p, c.c_void_p],
    "barrier": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "send": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int, c.c_int64, c.c_void_p, c.c_void_p],
    "recv": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int, c.c_int64, c.c_void_p, c.c_void_p, c.c_void_p],
    "send_recv": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "grid_ranks": [c.c_int32, c.c_void_p, c.c_int, c.c_int, c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "grid_create": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "grid_comm": [c.c_void_p, c.c_void_p, c.c_int32],
    "grid_destroy": [c.c_int32, c.c_void_p],
    "comm_last_calls": [c.c_int32, c.c_void_p, c.c_void_p],
    "comm_get_counters": [c.c_int32, c.c_void_p, c.c_void_p],
    "comm_get_sharp": [c.c_int32, c.c_void_p, c.c_void_p],
    "offer_profiler": [None],
    "gpu_check": [c.c_int32, c.c_int, c.c_void_p],
    "plan_create": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "plan_destroy": [None, c.c_void_p],
    "plan_bucket_count": [c.c_size_t, c.c_void_p],
    "plan_bucket": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "plan_locate": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "sync_create": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "sync_destroy": [c.c_int32, c.c_void_p],
    "sync_plan": [c.c_void_p, c.c_void_p],
    "sync_collectives": [c.c_uint64, c.c_void_p],
    "sync_view": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_bind": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_zero": [c.c_int32, c.c_void_p],
    "sync_mark_ready": [c.c_int32, c.c_void_p, c.c_size_t],
    "sync_add": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_next_micro_batch": [c.c_int32, c.c_void_p],
    "sync_set_stream": [c.c_int32, c.c_void_p, c.c_void_p],
    "sync_set_micro_batches": [c.c_int32, c.c_void_p, c.c_int],
    "sync_set_token_count": [c.c_int32, c.c_void_p, c.c_double],
    "sync_bucket_ready": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_start_bucket": [c.c_int32, c.c_void_p, c.c_size_t],
    "sync_bucket_request": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_flush": [c.c_int32, c.c_void_p],
    "sync_finish": [c.c_int32, c.c_void_p],
    "sync_cancel": [c.c_int32, c.c_void_p],
    "sync_non_finite": [c.c_int32, c.c_void_p, c.c_void_p],
    "sync_norm": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "sync_unused": [c.c_int32, c.c_void_p, c.c_void_p],
    "sync_rebuild": [c.c_int32, c.c_void_p, c.c_int32, c.c_void_p],
    "sync_get_residuals": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "sync_set_residuals": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p, c.c_void_p],
    "sync_shard": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_parameter_view": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "sync_gather_parameters": [c.c_int32, c.c_void_p],
    "sync_parameter_request": [c.c_int32, c.c_void_p, c.c_size_t, c.c_void_p],
    "schedule_steps": [c.c_int32, c.c_void_p, c.c_int, c.c_void_p, c.c_size_t, c.c_void_p],
    "schedule_actions": [c.c_int32, c.c_void_p, c.c_int, c.c_void_p, c.c_size_t, c.c_void_p],
    "schedule_simulate": [c.c_int32, c.c_void_p, c.c_double, c.c_double, c.c_double, c.c_void_p],
    "schedule_simulate_split": [c.c_int32, c.c_void_p, c.c_double, c.c_double, c.c_double, c.c_double, c.c_void_p],
    "exchange_create": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "exchange_post": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_void_p],
    "exchange_destroy": [c.c_int32, c.c_void_p],
    "relay_loss": [c.c_int32, c.c_void_p, c.c_void_p, c.c_int, c.c_void_p],
    "turn_allocate": [c.c_int32, c.c_void_p, c.c_size_t],
    "pipeline_create": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "pipeline_set_micro_batches": [c.c_int32, c.c_void_p, c.c_int],
    "pipeline_train": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "pipeline_evaluate": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "pipeline_destroy": [c.c_int32, c.c_void_p],
    "queue_create": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "queue_all_reduce": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t, c.c_int32, c.c_int32, c.c_void_p, c.c_void_p],
    "queue_flush": [c.c_int32, c.c_void_p],
    "queue_destroy": [c.c_int32, c.c_void_p],
    "comm_exclude": [c.c_int32, c.c_void_p, c.c_void_p, c.c_size_t, c.c_double, c.c_void_p, c.c_void_p],
    "comm_agree": [c.c_int32, c.c_void_p, c.c_void_p, c.c_double, c.c_void_p],
    "sync_move": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
    "listener_create": [c.c_int32, c.c_void_p, c.c_void_p],
    "listener_destroy": [None, c.c_void_p],
    "comm_grow": [c.c_int32, c.c_void_p, c.c_void_p, c.c_double, c.c_void_p],
    "comm_join": [c.c_int32, c.c_void_p, c.c_void_p, c.c_void_p],
}
