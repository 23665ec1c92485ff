/** @file
 * The fusion queue: fuses small all-reduces for callers that have no tensor list up front.
 *
 * Consecutive all-reduces of one dtype, op and scale share a bucket. It starts when the next one
 * does not fit or match, on a flush, or when one of its requests is tested or waited on. All ranks
 * must submit the same sequence and cause the flushes at the same points; otherwise they get
 * FUSECOMM_MISMATCH. Flush before starting another collective on the communicator. */
#ifndef FUSECOMM_QUEUE_H_
#define FUSECOMM_QUEUE_H_

#include "fusecomm/collectives.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A fusion queue. */
typedef struct fusecomm_queue fusecomm_queue;

/** Options of a queue. */
typedef struct fusecomm_queue_options {
  size_t struct_size;     /**< The sizeof of this struct. */
  size_t bucket_bytes;    /**< The size of the queue's bucket. Default: 32 MiB. */
  fusecomm_memory memory; /**< Where the buffers lie. Default: on the host. */
  int32_t reserved;       /**< Leave it 0. */
  void* stream;           /**< For device memory: the cudaStream_t on which they become ready. */
} fusecomm_queue_options;

/** Creates a queue. Collective.
 * @param comm The ranks to reduce over.
 * @param options The options, or NULL.
 * @param queue Receives the queue. */
fusecomm_status fusecomm_queue_create(fusecomm_comm* comm, const fusecomm_queue_options* options,
                                      fusecomm_queue** queue);

/** Submits an all-reduce to a queue.
 * @param queue The queue.
 * @param options NULL, or options of which only the scale and the label are used.
 * @param in,out,count,dtype,op,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_queue_all_reduce(fusecomm_queue* queue, const void* in, void* out,
                                          size_t count, fusecomm_dtype dtype, fusecomm_op op,
                                          const fusecomm_call_options* options,
                                          fusecomm_request** request);

/** Starts the all-reduces that have been submitted, without waiting for them.
 * @param queue The queue. */
fusecomm_status fusecomm_queue_flush(fusecomm_queue* queue);

/** Flushes a queue and destroys it. Pending buckets are treated as in fusecomm_comm_destroy().
 * @param queue The queue, or NULL. */
fusecomm_status fusecomm_queue_destroy(fusecomm_queue* queue);

#ifdef __cplusplus
}
#endif

#endif
