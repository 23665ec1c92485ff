/* Gradient sync: reduces a model's gradients in fused buckets while the backward pass goes on.
 *
 * In a step, produce each gradient and mark it ready, in any order and from any thread; then call
 * fusecomm_sync_finish(). A bucket starts as soon as it and all before it are full. From the first
 * mark to the finish, start no other collective on the communicator: its place among the buckets
 * would depend on timing. Tensors are numbered by their position in the list given at creation.
 */
#ifndef FUSECOMM_SYNC_H_
#define FUSECOMM_SYNC_H_

#include "fusecomm/comm.h"
#include "fusecomm/request.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fusecomm_tensor {
  const char* name; /* Unique. NULL: its number. */
  size_t count;
  fusecomm_dtype dtype;
} fusecomm_tensor;

/* All ranks must choose alike, except for `manual_start` and `stream`. */
typedef struct fusecomm_sync_options {
  size_t struct_size;
  size_t bucket_bytes;       /* Only a lone tensor exceeds it. Default: 32 MiB. */
  size_t first_bucket_bytes; /* A smaller bound for the first bucket, so that it starts sooner. */
  int32_t sum;               /* Sum, instead of averaging over ranks and micro-batches. */
  int32_t bound;             /* Gradients stay in your memory; see fusecomm_sync_bind(). */
  double scale;              /* Multiplies the result. 0: none. */
  int32_t manual_start;      /* You start the buckets; see fusecomm_sync_start_bucket(). */
  fusecomm_memory memory;
  void* stream;          /* For device memory: the cudaStream_t on which gradients are produced. */
  int32_t micro_batches; /* In a step. Default: 1. */
  int32_t accumulate_in_float32; /* The buckets, and so the views, of 16-bit floats are float32. */
  /* float32 buckets travel as FUSECOMM_BFLOAT16 or FUSECOMM_FLOAT16, at a loss of precision.
   * FUSECOMM_INT8 is used only between hosts, and is refused for device memory. */
  fusecomm_dtype wire_dtype;
  /* Each rank gets only a shard of the reduced gradients; this many ranks hold one replica between
   * them. From 1 up, the parameters live here too. It must divide the communicator's size. */
  int32_t sharding;
  int32_t whole_tensors; /* Shards are whole tensors, rather than equal slices of each bucket. */
  int32_t reserved;
  /* This rank's sharding and replica groups, as from a grid. Default: they are created. */
  fusecomm_comm* sharding_comm;
  fusecomm_comm* replica_comm;
  /* With `sharding`: it holds and gathers parameters, and takes no gradients. For a sharded
   * optimizer beside another sync, which gives every rank the whole gradients. */
  int64_t parameters_only;
  /* Finds out who made a step's result infinite or NaN; see fusecomm_sync_non_finite(). With device
   * memory, the host then waits for the stream at every bucket. Also FUSECOMM_FIND_NON_FINITE=1. */
  int64_t find_non_finite;
  /* With FUSECOMM_INT8: what quantising loses is dropped, instead of added to the next step. */
  int64_t no_error_feedback;
  /* The average is over ranks alone, for callers that have scaled each micro-batch's loss. */
  int64_t sum_micro_batches;
} fusecomm_sync_options;

/* ---- The plan: which tensor lies where. ---- */

typedef struct fusecomm_plan fusecomm_plan;

/* Local. `tensors` are in forward order, and the buckets fill from the last. */
fusecomm_status fusecomm_plan_create(const fusecomm_tensor* tensors, size_t count,
                                     const fusecomm_sync_options* options, fusecomm_plan** plan);
void fusecomm_plan_destroy(fusecomm_plan* plan);

size_t fusecomm_plan_bucket_count(const fusecomm_plan* plan);

typedef struct fusecomm_bucket_info {
  size_t struct_size;
  size_t bytes;
  const size_t* tensors; /* In the order in which they lie; valid as long as the plan. */
  size_t tensor_count;
  fusecomm_dtype dtype;
  int32_t reserved;
} fusecomm_bucket_info;
fusecomm_status fusecomm_plan_bucket(const fusecomm_plan* plan, size_t bucket,
                                     fusecomm_bucket_info* info);

/* The tensor's bucket, and its offset there in elements. Either pointer may be NULL. */
fusecomm_status fusecomm_plan_locate(const fusecomm_plan* plan, size_t tensor, size_t* bucket,
                                     size_t* offset);

/* ---- Setting up. ---- */

typedef struct fusecomm_sync fusecomm_sync;

/* Collective. Ranks whose plans differ get FUSECOMM_MISMATCH, naming the first tensor that does. */
fusecomm_status fusecomm_sync_create(fusecomm_comm* comm, const fusecomm_tensor* tensors,
                                     size_t count, const fusecomm_sync_options* options,
                                     fusecomm_sync** sync);

/* Local. Frees the views. Pending buckets are treated as in fusecomm_comm_destroy(). */
fusecomm_status fusecomm_sync_destroy(fusecomm_sync* sync);

/* The sync owns the plan. */
const fusecomm_plan* fusecomm_sync_plan(const fusecomm_sync* sync);

/* The collectives that it has started for gradients and parameters since its creation. */
uint64_t fusecomm_sync_collectives(const fusecomm_sync* sync);

/* The gradient's place in its bucket, the same in every step. Write the gradient there, and read
 * the result there. From marking it until its bucket is complete, leave it alone. */
fusecomm_status fusecomm_sync_view(fusecomm_sync* sync, size_t tensor, void** data);

/* With `bound`: your memory takes the place of the view, until you bind other memory. */
fusecomm_status fusecomm_sync_bind(fusecomm_sync* sync, size_t tensor, void* data);

/* ---- A step. ---- */

/* Zeroes every gradient, for callers that always add to them. */
fusecomm_status fusecomm_sync_zero(fusecomm_sync* sync);

/* The gradient of this micro-batch has been written or added to the view. Once a micro-batch. */
fusecomm_status fusecomm_sync_mark_ready(fusecomm_sync* sync, size_t tensor);

/* Copies `gradient`, in the tensor's own dtype, to the view if it is the step's first, adds it
 * otherwise, and marks it ready. */
fusecomm_status fusecomm_sync_add(fusecomm_sync* sync, size_t tensor, const void* gradient);

/* The marked gradient has changed again, too late for its bucket. fusecomm_sync_unused() tells all
 * ranks. */
fusecomm_status fusecomm_sync_mark_stale(fusecomm_sync* sync, size_t tensor);

/* Local. The arithmetic of fusecomm_sync_add(), for callers that do not know the number of
 * micro-batches in advance: sets `sum` to `gradient` if `is_first`, and otherwise adds to it.
 * `dtype` is float32 or a 16-bit float. `gpu` is FUSECOMM_GPU(n), or 0 for host memory. */
fusecomm_status fusecomm_accumulate(const void* gradient, float* sum, size_t count,
                                    fusecomm_dtype dtype, int is_first, int gpu, void* stream);

/* Call it between micro-batches. Only the last one starts communication. */
fusecomm_status fusecomm_sync_next_micro_batch(fusecomm_sync* sync);

/* Replaces the option `stream`. Work on the earlier one that this step needs must precede the new
 * one's. Not beside other calls on the sync. */
fusecomm_status fusecomm_sync_set_stream(fusecomm_sync* sync, void* stream);

/* Between steps. */
fusecomm_status fusecomm_sync_set_micro_batches(fusecomm_sync* sync, int count);

/* Collective, before the step's last backward pass. This step's result is the sum divided by the
 * total of all ranks' `tokens`, instead of by the ranks and micro-batches. */
fusecomm_status fusecomm_sync_set_token_count(fusecomm_sync* sync, double tokens);

/* With `manual_start`: all ranks start the buckets in one order, each once it is ready. */
fusecomm_status fusecomm_sync_bucket_ready(fusecomm_sync* sync, size_t bucket, int* ready);
fusecomm_status fusecomm_sync_start_bucket(fusecomm_sync* sync, size_t bucket);

/* A new handle for the bucket's reduction in this step, or NULL if that has not started yet. */
fusecomm_status fusecomm_sync_bucket_request(fusecomm_sync* sync, size_t bucket,
                                             fusecomm_request** request);

/* Starts every bucket that has not started, without waiting. A gradient that this rank has not
 * produced in any micro-batch counts as zero. */
fusecomm_status fusecomm_sync_flush(fusecomm_sync* sync);

/* Flushes, waits for all buckets and ends the step. With device memory it is the stream that waits,
 * so a failure may show only later: see fusecomm_gpu_check(). */
fusecomm_status fusecomm_sync_finish(fusecomm_sync* sync);

/* Forgets this step's marks, as after a failed backward pass. Refused once a bucket has started. */
fusecomm_status fusecomm_sync_cancel(fusecomm_sync* sync);

typedef struct fusecomm_non_finite {
  size_t struct_size;
  int32_t found;       /* If 0, the result is finite and the rest means nothing. */
  int32_t rank;        /* The lowest whose gradients were not finite, or -1: the sum overflowed. */
  size_t tensor;       /* The last such in the list, which backward reaches first. */
  const char* message; /* Also names other such ranks. Valid until this thread's next such call. */
} fusecomm_non_finite;

/* Local, with `find_non_finite`. About the last finished step, and the same on every rank. The
 * communicator's log gets the message too, as a warning. */
fusecomm_status fusecomm_sync_non_finite(fusecomm_sync* sync, fusecomm_non_finite* non_finite);

/* ---- After a step. Each of these is collective. ---- */

/* The 2-norm of all reduced gradients, the same on every rank, and whether any of them is infinite
 * or NaN, for one small all-reduce. Either pointer may be NULL. */
fusecomm_status fusecomm_sync_norm(fusecomm_sync* sync, double* norm, int* non_finite);

/* Sets one byte for each tensor: whether no rank produced its gradient, or any marked it stale. */
enum { FUSECOMM_GRADIENT_USED = 0, FUSECOMM_GRADIENT_UNUSED = 1, FUSECOMM_GRADIENT_STALE = 2 };
fusecomm_status fusecomm_sync_unused(fusecomm_sync* sync, uint8_t* unused);

typedef int32_t fusecomm_rebuild;
enum {
  FUSECOMM_REBUILD_ORDER = 0, /* Fill the buckets in the order in which the gradients arrived. */
  FUSECOMM_REBUILD_TUNE = 1   /* Also time the group, and size the buckets to expose the least. */
};

/* Creates a sync with a better plan, the same on all ranks. It has new views and shards, and a copy
 * of the parameters and residuals. Destroy the old one when you have moved over. */
fusecomm_status fusecomm_sync_rebuild(fusecomm_sync* sync, fusecomm_rebuild how,
                                      fusecomm_sync** rebuilt);

/* ---- The state of error feedback, for checkpoints. Both calls are local, between steps. ---- */

/* Fills two arrays of the tensor's size with what quantising has lost so far: of this host's
 * partial sum, and of the sums that this host owns. A host's first rank holds them; the others get
 * zeros. */
fusecomm_status fusecomm_sync_get_residuals(fusecomm_sync* sync, size_t tensor, float* of_partial,
                                            float* of_sum);

/* Restores them, for the same placement of ranks on hosts. */
fusecomm_status fusecomm_sync_set_residuals(fusecomm_sync* sync, size_t tensor,
                                            const float* of_partial, const float* of_sum);

/* ---- Sharded optimizers. ---- */

typedef struct fusecomm_shard {
  size_t struct_size;
  size_t start;    /* This rank owns the tensor's elements from here, */
  size_t count;    /* and this many: perhaps none. Without sharding, all. */
  void* gradient;  /* Their reduced gradient, after a step, in the bucket's dtype. */
  void* parameter; /* Their place in the parameter's view; NULL if `sharding` is 0. */
} fusecomm_shard;
fusecomm_status fusecomm_sync_shard(fusecomm_sync* sync, size_t tensor, fusecomm_shard* shard);

/* Where to keep the whole parameter. On the host this is ordinary memory, so a child that is forked
 * while no gathering is pending keeps the values of that moment. */
fusecomm_status fusecomm_sync_parameter_view(fusecomm_sync* sync, size_t tensor, void** data);

/* Collective, after the optimizer has updated this rank's shard. Starts gathering the parameters,
 * bucket by bucket in forward order. */
fusecomm_status fusecomm_sync_gather_parameters(fusecomm_sync* sync);

/* A new handle for the last gathering of a bucket's parameters. Wait for it before using them. */
fusecomm_status fusecomm_sync_parameter_request(fusecomm_sync* sync, size_t bucket,
                                                fusecomm_request** request);

#ifdef __cplusplus
}
#endif

#endif
