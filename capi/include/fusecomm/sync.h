/** @file
 * Gradient sync: reduces a model's gradients in fused buckets while the backward pass goes on.
 *
 * In a step, produce each gradient and mark it ready, in any order and from any thread; then call
 * fusecomm_sync_finish(). A bucket starts as soon as it and all before it are full. From the first
 * mark to the finish, start no other collective on the communicator: its place among the buckets
 * would depend on timing. Tensors are numbered by their position in the list given at creation. */
#ifndef FUSECOMM_SYNC_H_
#define FUSECOMM_SYNC_H_

#include "fusecomm/comm.h"
#include "fusecomm/request.h"

#ifdef __cplusplus
extern "C" {
#endif

/** One gradient of a model. */
typedef struct fusecomm_tensor {
  const char* name;     /**< A unique name for messages. Default: its number. */
  size_t count;         /**< The number of elements. */
  fusecomm_dtype dtype; /**< Their type. */
} fusecomm_tensor;

/** Options of a sync. A flag is on if it is nonzero. All ranks must choose alike, except for
 * `manual_start` and `stream`. */
typedef struct fusecomm_sync_options {
  size_t struct_size; /**< The sizeof of this struct. */
  /** The largest size of a bucket, which only a lone tensor exceeds. Default: 32 MiB. */
  size_t bucket_bytes;
  size_t first_bucket_bytes; /**< A smaller bound for the first bucket, so that it starts sooner. */
  int32_t sum;               /**< Sum, instead of averaging over ranks and micro-batches. */
  int32_t bound;             /**< Gradients stay in your memory; see fusecomm_sync_bind(). */
  double scale;              /**< Multiplies the result. 0 means no scaling. */
  int32_t manual_start;      /**< You start the buckets; see fusecomm_sync_start_bucket(). */
  fusecomm_memory memory;    /**< Where the gradients lie. Default: on the host. */
  void* stream; /**< For device memory: the cudaStream_t on which gradients are produced. */
  int32_t micro_batches;         /**< The number of micro-batches in a step. Default: 1. */
  int32_t accumulate_in_float32; /**< Gives 16-bit floats float32 buckets, and so float32 views. */
  /** A smaller type in which float32 buckets travel, at a loss of precision: FUSECOMM_BFLOAT16,
   * FUSECOMM_FLOAT16 or FUSECOMM_INT8. The last is used only between hosts, and is refused for
   * device memory. */
  fusecomm_dtype wire_dtype;
  /** How many ranks divide the reduced gradients between them, so that each gets only its shard. It
   * must divide the communicator's size. With 1 or more, the sync holds the parameters too. */
  int32_t sharding;
  int32_t whole_tensors; /**< Shards are whole tensors, rather than equal slices of each bucket. */
  int32_t reserved;      /**< Leave it 0. */
  /** The ranks that hold one replica with this rank, as from a grid. Default: it is created. */
  fusecomm_comm* sharding_comm;
  /** The ranks that hold the same shard as this rank. Default: it is created. */
  fusecomm_comm* replica_comm;
  /** With `sharding`: the sync holds and gathers parameters, and takes no gradients. This is for a
   * sharded optimizer beside another sync, which gives every rank the whole gradients. */
  int64_t parameters_only;
  /** Finds out who made a step's result infinite or NaN; see fusecomm_sync_non_finite(). With
   * device memory, the host then waits for the stream at every bucket. FUSECOMM_FIND_NON_FINITE=1
   * turns it on too. */
  int64_t find_non_finite;
  /** With FUSECOMM_INT8: what quantising loses is dropped, instead of added to the next step. */
  int64_t no_error_feedback;
  /** The average is over ranks alone, for callers that have scaled each micro-batch's loss. */
  int64_t sum_micro_batches;
} fusecomm_sync_options;

/* ---- The plan: which tensor lies where. ---- */

/** The assignment of tensors to buckets. */
typedef struct fusecomm_plan fusecomm_plan;

/** Makes the plan that a sync would have, without creating the sync. Local.
 * @param tensors,count,options As for fusecomm_sync_create().
 * @param plan Receives the plan. */
fusecomm_status fusecomm_plan_create(const fusecomm_tensor* tensors, size_t count,
                                     const fusecomm_sync_options* options, fusecomm_plan** plan);

/** Frees a plan from fusecomm_plan_create().
 * @param plan The plan, or NULL. */
void fusecomm_plan_destroy(fusecomm_plan* plan);

/** Returns the number of buckets.
 * @param plan The plan. NULL gives 0. */
size_t fusecomm_plan_bucket_count(const fusecomm_plan* plan);

/** What a bucket holds. */
typedef struct fusecomm_bucket_info {
  size_t struct_size; /**< The sizeof of this struct. */
  size_t bytes;       /**< Its size. */
  /** Its tensors' numbers, in the order in which they lie. Valid as long as the plan. */
  const size_t* tensors;
  size_t tensor_count;  /**< The length of that list. */
  fusecomm_dtype dtype; /**< The type of its elements. */
  int32_t reserved;     /**< Leave it 0. */
} fusecomm_bucket_info;

/** Describes a bucket.
 * @param plan The plan.
 * @param bucket The bucket's number. Bucket 0 starts first.
 * @param info Receives the description. Set its `struct_size` first. */
fusecomm_status fusecomm_plan_bucket(const fusecomm_plan* plan, size_t bucket,
                                     fusecomm_bucket_info* info);

/** Finds a tensor's place.
 * @param plan The plan.
 * @param tensor The tensor's number.
 * @param bucket Receives its bucket's number, unless this is NULL.
 * @param offset Receives its offset there in elements, unless this is NULL. */
fusecomm_status fusecomm_plan_locate(const fusecomm_plan* plan, size_t tensor, size_t* bucket,
                                     size_t* offset);

/* ---- Setting up. ---- */

/** A sync: the buckets of one model's gradients, and the state of the current step. */
typedef struct fusecomm_sync fusecomm_sync;

/** Creates a sync. Collective. Ranks whose plans differ get FUSECOMM_MISMATCH, naming the first
 * tensor that does.
 * @param comm The ranks to reduce over.
 * @param tensors The gradients, in the order of the forward pass. Buckets fill from the last one.
 * @param count The number of tensors.
 * @param options The options, or NULL.
 * @param sync Receives the sync. */
fusecomm_status fusecomm_sync_create(fusecomm_comm* comm, const fusecomm_tensor* tensors,
                                     size_t count, const fusecomm_sync_options* options,
                                     fusecomm_sync** sync);

/** Destroys a sync and frees its views. Local. Pending buckets are treated as in
 * fusecomm_comm_destroy().
 * @param sync The sync, or NULL. */
fusecomm_status fusecomm_sync_destroy(fusecomm_sync* sync);

/** Returns a sync's plan, which the sync owns.
 * @param sync The sync. NULL gives NULL. */
const fusecomm_plan* fusecomm_sync_plan(const fusecomm_sync* sync);

/** Returns how many collectives a sync has started for gradients and parameters.
 * @param sync The sync. NULL gives 0. */
uint64_t fusecomm_sync_collectives(const fusecomm_sync* sync);

/** Gets a gradient's "view": its place in its bucket, which is the same in every step. Write the
 * gradient there, and read the result there. From marking it until its bucket is complete, leave
 * it alone.
 * @param sync,tensor The sync, and the tensor's number.
 * @param data Receives the address. */
fusecomm_status fusecomm_sync_view(fusecomm_sync* sync, size_t tensor, void** data);

/** With the option `bound`, puts your memory in the place of a view, until you bind other memory.
 * @param sync,tensor The sync, and the tensor's number.
 * @param data The gradient, which the result will overwrite. */
fusecomm_status fusecomm_sync_bind(fusecomm_sync* sync, size_t tensor, void* data);

/* ---- A step. ---- */

/** Zeroes every gradient, for callers that always add to them.
 * @param sync The sync. */
fusecomm_status fusecomm_sync_zero(fusecomm_sync* sync);

/** Says that this micro-batch's gradient has been written or added to its view. Call it once for
 * each micro-batch.
 * @param sync,tensor The sync, and the tensor's number. */
fusecomm_status fusecomm_sync_mark_ready(fusecomm_sync* sync, size_t tensor);

/** Copies a gradient to its view if it is the step's first, adds it otherwise, and marks it ready.
 * @param sync,tensor The sync, and the tensor's number.
 * @param gradient This micro-batch's gradient, in the tensor's own dtype. */
fusecomm_status fusecomm_sync_add(fusecomm_sync* sync, size_t tensor, const void* gradient);

/** Says that a marked gradient has changed again, too late for its bucket. fusecomm_sync_unused()
 * then tells all ranks.
 * @param sync,tensor The sync, and the tensor's number. */
fusecomm_status fusecomm_sync_mark_stale(fusecomm_sync* sync, size_t tensor);

/** Does the arithmetic of fusecomm_sync_add(), for callers that do not know the number of
 * micro-batches in advance. Local.
 * @param gradient The elements to add.
 * @param sum The float32 elements to add them to.
 * @param count The number of elements.
 * @param dtype The type of `gradient`: float32 or a 16-bit float.
 * @param is_first If nonzero, `sum` is overwritten instead.
 * @param gpu FUSECOMM_GPU(n), or 0 for host memory.
 * @param stream For a GPU, the cudaStream_t to work on. */
fusecomm_status fusecomm_accumulate(const void* gradient, float* sum, size_t count,
                                    fusecomm_dtype dtype, int is_first, int gpu, void* stream);

/** Moves on to the step's next micro-batch. Only the last one starts communication.
 * @param sync The sync. */
fusecomm_status fusecomm_sync_next_micro_batch(fusecomm_sync* sync);

/** Replaces the option `stream`. No other call on the sync may run meanwhile.
 * @param sync The sync.
 * @param stream A cudaStream_t. Its work must follow whatever this step needs from the earlier
 *   one. */
fusecomm_status fusecomm_sync_set_stream(fusecomm_sync* sync, void* stream);

/** Replaces the option `micro_batches`. Call it between steps.
 * @param sync The sync.
 * @param count The number of micro-batches in a step. */
fusecomm_status fusecomm_sync_set_micro_batches(fusecomm_sync* sync, int count);

/** Averages this step over tokens: the summed gradients are divided by the total of all ranks'
 * tokens, instead of by the ranks and micro-batches. The loss must therefore be a sum over its
 * tokens, not a mean. Collective. Call it before the step's last backward pass.
 * @param sync The sync.
 * @param tokens This rank's tokens in all micro-batches of the step. It may be 0 on some ranks. */
fusecomm_status fusecomm_sync_set_token_count(fusecomm_sync* sync, double tokens);

/** With `manual_start`, asks whether a bucket can be started.
 * @param sync,bucket The sync, and the bucket's number.
 * @param ready Receives 1 if all its gradients are marked, and otherwise 0. */
fusecomm_status fusecomm_sync_bucket_ready(fusecomm_sync* sync, size_t bucket, int* ready);

/** With `manual_start`, starts a bucket that is ready. All ranks must start them in one order.
 * @param sync,bucket The sync, and the bucket's number. */
fusecomm_status fusecomm_sync_start_bucket(fusecomm_sync* sync, size_t bucket);

/** Gets a request for a bucket's reduction in this step.
 * @param sync,bucket The sync, and the bucket's number.
 * @param request Receives a new handle, or NULL if the bucket has not started yet. */
fusecomm_status fusecomm_sync_bucket_request(fusecomm_sync* sync, size_t bucket,
                                             fusecomm_request** request);

/** Starts every bucket that has not started, without waiting. A gradient that this rank has not
 * produced in any micro-batch counts as zero.
 * @param sync The sync. */
fusecomm_status fusecomm_sync_flush(fusecomm_sync* sync);

/** Flushes, waits for all buckets and ends the step. With device memory it is the stream that
 * waits, so a failure may show only later: see fusecomm_gpu_check().
 * @param sync The sync. */
fusecomm_status fusecomm_sync_finish(fusecomm_sync* sync);

/** Forgets this step's marks, as after a failed backward pass. Refused once a bucket has started.
 * @param sync The sync. */
fusecomm_status fusecomm_sync_cancel(fusecomm_sync* sync);

/** Where a step's infinity or NaN came from. */
typedef struct fusecomm_non_finite {
  size_t struct_size; /**< The sizeof of this struct. */
  int32_t found;      /**< If 0, the result is finite and the rest means nothing. */
  /** The lowest rank whose gradients were not finite, or -1 if only the sum overflowed. */
  int32_t rank;
  size_t tensor; /**< The last such tensor in the list, which backward reaches first. */
  /** The finding as text, with any other such ranks. Valid until this thread's next such call. */
  const char* message;
} fusecomm_non_finite;

/** With `find_non_finite`, reports on the last finished step. Local, and the same on every rank.
 * The communicator's log gets the message too, as a warning.
 * @param sync The sync.
 * @param non_finite Receives the report. Set its `struct_size` first. */
fusecomm_status fusecomm_sync_non_finite(fusecomm_sync* sync, fusecomm_non_finite* non_finite);

/* ---- After a step. ---- */

/** Computes the 2-norm of all reduced gradients after a step. Collective: it costs one small
 * all-reduce.
 * @param sync The sync.
 * @param norm Receives the norm, which is the same on every rank. It may be NULL.
 * @param non_finite Receives 1 if any gradient is infinite or NaN, and otherwise 0. It may be
 *   NULL. */
fusecomm_status fusecomm_sync_norm(fusecomm_sync* sync, double* norm, int* non_finite);

enum {
  FUSECOMM_GRADIENT_USED = 0,   /**< Some rank produced the gradient. */
  FUSECOMM_GRADIENT_UNUSED = 1, /**< No rank produced it. */
  FUSECOMM_GRADIENT_STALE = 2   /**< Some rank marked it stale. */
};

/** Finds out, after a step, which gradients no rank has produced. Collective.
 * @param sync The sync.
 * @param unused Receives one of the FUSECOMM_GRADIENT_* values for each tensor. */
fusecomm_status fusecomm_sync_unused(fusecomm_sync* sync, uint8_t* unused);

/** How fusecomm_sync_rebuild() improves a plan. */
typedef int32_t fusecomm_rebuild;
enum {
  FUSECOMM_REBUILD_ORDER = 0, /**< Fill the buckets in the order in which the gradients arrived. */
  /** Also time the group, and size the buckets so that ranks wait the least. */
  FUSECOMM_REBUILD_TUNE = 1
};

/** Creates a sync with a better plan, the same on all ranks. Collective, after a step.
 * @param sync The old sync. Destroy it when you have moved over.
 * @param how What to improve.
 * @param rebuilt Receives the new sync. It has new views and shards, and a copy of the parameters
 *   and residuals. */
fusecomm_status fusecomm_sync_rebuild(fusecomm_sync* sync, fusecomm_rebuild how,
                                      fusecomm_sync** rebuilt);

/* ---- The state of error feedback, for checkpoints. ---- */

/** Reads a tensor's "residuals", which are what quantising to int8 has lost so far. Local, between
 * steps. A host's first rank holds them, and the others get zeros.
 * @param sync,tensor The sync, and the tensor's number.
 * @param of_partial An array of the tensor's length. Receives what this host's partial sum has
 *   lost.
 * @param of_sum Another such array. Receives what the sums that this host owns have lost. */
fusecomm_status fusecomm_sync_get_residuals(fusecomm_sync* sync, size_t tensor, float* of_partial,
                                            float* of_sum);

/** Restores a tensor's residuals, for the same placement of ranks on hosts. Local, between steps.
 * @param sync,tensor The sync, and the tensor's number.
 * @param of_partial,of_sum What fusecomm_sync_get_residuals() gave this rank. */
fusecomm_status fusecomm_sync_set_residuals(fusecomm_sync* sync, size_t tensor,
                                            const float* of_partial, const float* of_sum);

/* ---- Sharded optimizers. ---- */

/** The elements of one tensor that this rank owns. */
typedef struct fusecomm_shard {
  size_t struct_size; /**< The sizeof of this struct. */
  size_t start;       /**< The index of the first. */
  size_t count;       /**< Their number, which may be 0. Without sharding a rank owns all. */
  void* gradient;     /**< Their reduced gradient, after a step, in the bucket's dtype. */
  void* parameter;    /**< Their place in the parameter's view; NULL if `sharding` is 0. */
} fusecomm_shard;

/** Gets this rank's shard of a tensor. Local.
 * @param sync,tensor The sync, and the tensor's number.
 * @param shard Receives it. Set its `struct_size` first. */
fusecomm_status fusecomm_sync_shard(fusecomm_sync* sync, size_t tensor, fusecomm_shard* shard);

/** With `sharding`, gets the place in which to keep a whole parameter. On the host this is ordinary
 * memory, so a child that is forked while no gathering is pending keeps the values of that moment.
 * @param sync,tensor The sync, and the tensor's number.
 * @param data Receives the address. */
fusecomm_status fusecomm_sync_parameter_view(fusecomm_sync* sync, size_t tensor, void** data);

/** Collective, after the optimizer has updated this rank's shard. Starts gathering the parameters,
 * bucket by bucket in forward order.
 * @param sync The sync. */
fusecomm_status fusecomm_sync_gather_parameters(fusecomm_sync* sync);

/** Gets a request for the last gathering of a bucket's parameters. Wait for it before using them.
 * @param sync,bucket The sync, and the bucket's number.
 * @param request Receives a new handle. Before the first gathering it is already complete. */
fusecomm_status fusecomm_sync_parameter_request(fusecomm_sync* sync, size_t bucket,
                                                fusecomm_request** request);

#ifdef __cplusplus
}
#endif

#endif
