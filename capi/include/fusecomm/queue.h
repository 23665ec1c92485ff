/* The fusion queue: fuses small all-reduces for callers that have no tensor list up front.
 *
 * Consecutive all-reduces of one dtype, op and scale share a bucket. It starts when the next one
 * does not fit or match, on a flush, or when one of its requests is tested or waited on. All ranks
 * must submit the same sequence and cause the flushes at the same points; otherwise they get
 * FUSECOMM_MISMATCH. Flush before starting another collective on the communicator.
 */
#ifndef FUSECOMM_QUEUE_H_
#define FUSECOMM_QUEUE_H_

#include "fusecomm/collectives.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fusecomm_queue fusecomm_queue;

typedef struct fusecomm_queue_options {
  size_t struct_size;
  size_t bucket_bytes; /* The queue allocates this much. Default: 32 MiB. */
  fusecomm_memory memory;
  int32_t reserved;
  void* stream; /* For device memory. */
} fusecomm_queue_options;

/* Collective. */
fusecomm_status fusecomm_queue_create(fusecomm_comm* comm, const fusecomm_queue_options* options,
                                      fusecomm_queue** queue);

/* Like fusecomm_all_reduce(). Of `options`, the scale and the label count. */
fusecomm_status fusecomm_queue_all_reduce(fusecomm_queue* queue, const void* in, void* out,
                                          size_t count, fusecomm_dtype dtype, fusecomm_op op,
                                          const fusecomm_call_options* options,
                                          fusecomm_request** request);

fusecomm_status fusecomm_queue_flush(fusecomm_queue* queue);

/* Flushes. Pending buckets are treated as in fusecomm_comm_destroy(). NULL is fine. */
fusecomm_status fusecomm_queue_destroy(fusecomm_queue* queue);

#ifdef __cplusplus
}
#endif

#endif
