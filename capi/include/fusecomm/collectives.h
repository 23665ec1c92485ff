/* Collectives, and send and recv.
 *
 * Counts are in elements and may be 0; buffers may have any alignment. `in` and `out` must not
 * overlap, except as each call allows for working in place. A buffer that a rank does not use may
 * be NULL there.
 *
 * Ranks compare the collective, memory, count, dtype, op, root, scale and label of every call, and
 * a difference is FUSECOMM_MISMATCH on all of them. On host memory every element is reduced in one
 * fixed order, so all ranks get the same bits, however the data is cut into calls.
 *
 * On device memory that order is an option of the communicator. Operations run one after another on
 * its stream, so both halves of an exchange belong in one fusecomm_send_recv(); messages need a
 * named peer, meet in order, and must then have equal tags and lengths; reduced buffers must be
 * aligned to their element; failed work fills its outputs with NaN; and a call that is captured in
 * a graph is not compared and has no deadline. A blocking call blocks the host; see
 * fusecomm_stream_wait(). */
#ifndef FUSECOMM_COLLECTIVES_H_
#define FUSECOMM_COLLECTIVES_H_

#include "fusecomm/comm.h"
#include "fusecomm/request.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fusecomm_call_options {
  size_t struct_size;
  fusecomm_memory memory;
  int32_t reserved;
  void* stream;      /* For device memory: the cudaStream_t on which the buffers become ready. */
  double scale;      /* Multiplies a sum or average of floats. 0: none. */
  const char* label; /* Tells calls of equal shape apart, so that swapping them is an error. */
  double timeout_seconds; /* Default: the communicator's. */
  /* For recvs: a message of another dtype, or a shorter one, is FUSECOMM_MISMATCH too. */
  int32_t same_dtype;
  int32_t same_count;
  /* For all_gatherv, gatherv, scatterv and alltoallv: the element at which each rank's part starts,
   * in a buffer that has a part for each. NULL: end to end. What lies between is left alone. */
  const size_t* in_displacements;
  const size_t* out_displacements;
  /* Puts a call on host memory in the urgent lane, which the communicator's options must ask for.
   * The lane has its own order, so its calls do not wait for the others. All ranks must mark a
   * call alike, and an urgent send meets only an urgent recv. */
  int32_t urgent;
  int32_t unused; /* Must be 0. */
} fusecomm_call_options;

/* In place: out == in. */
fusecomm_status fusecomm_all_reduce(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                    fusecomm_dtype dtype, fusecomm_op op,
                                    const fusecomm_call_options* options,
                                    fusecomm_request** request);

/* Only `root` has an `out`. In place: out == in. */
fusecomm_status fusecomm_reduce(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                fusecomm_dtype dtype, fusecomm_op op, int root,
                                const fusecomm_call_options* options, fusecomm_request** request);

/* `in` has a part of `count` elements for each rank, and `out` gets the reduction of this rank's
 * part. In place: `out` is that part of `in`. */
fusecomm_status fusecomm_reduce_scatter(fusecomm_comm* comm, const void* in, void* out,
                                        size_t count, fusecomm_dtype dtype, fusecomm_op op,
                                        const fusecomm_call_options* options,
                                        fusecomm_request** request);

/* The same with uneven parts, which lie end to end. Every rank passes all ranks' `counts`. */
fusecomm_status fusecomm_reduce_scatterv(fusecomm_comm* comm, const void* in, void* out,
                                         const size_t* counts, fusecomm_dtype dtype, fusecomm_op op,
                                         const fusecomm_call_options* options,
                                         fusecomm_request** request);

/* `out` gets every rank's `count` elements, in rank order. In place: `in` is this rank's part of
 * it. */
fusecomm_status fusecomm_all_gather(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                    fusecomm_dtype dtype, const fusecomm_call_options* options,
                                    fusecomm_request** request);

/* The same with uneven parts, which lie end to end. Every rank passes all ranks' `counts`. */
fusecomm_status fusecomm_all_gatherv(fusecomm_comm* comm, const void* in, void* out,
                                     const size_t* counts, fusecomm_dtype dtype,
                                     const fusecomm_call_options* options,
                                     fusecomm_request** request);

/* Only `root` has an `in`. In place: out == in. */
fusecomm_status fusecomm_broadcast(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                   fusecomm_dtype dtype, int root,
                                   const fusecomm_call_options* options,
                                   fusecomm_request** request);

/* Like all-gather, but only `root` has an `out`. */
fusecomm_status fusecomm_gather(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                fusecomm_dtype dtype, int root,
                                const fusecomm_call_options* options, fusecomm_request** request);

/* The same with uneven parts. Each rank gives its own `count`. Only `root` has `counts`, which must
 * equal those. */
fusecomm_status fusecomm_gatherv(fusecomm_comm* comm, const void* in, size_t count, void* out,
                                 const size_t* counts, fusecomm_dtype dtype, int root,
                                 const fusecomm_call_options* options, fusecomm_request** request);

/* Only `root` has an `in`, with a part of `count` elements for each rank. In place: its `out` is
 * its own part. */
fusecomm_status fusecomm_scatter(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                 fusecomm_dtype dtype, int root,
                                 const fusecomm_call_options* options, fusecomm_request** request);

/* The same with uneven parts. Each rank gives its own `count`. Only `root` has `counts`, which must
 * equal those. */
fusecomm_status fusecomm_scatterv(fusecomm_comm* comm, const void* in, const size_t* counts,
                                  void* out, size_t count, fusecomm_dtype dtype, int root,
                                  const fusecomm_call_options* options, fusecomm_request** request);

/* Part j of rank i's `in` becomes part i of rank j's `out`; a part has `count` elements. */
fusecomm_status fusecomm_alltoall(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                  fusecomm_dtype dtype, const fusecomm_call_options* options,
                                  fusecomm_request** request);

/* The same with uneven parts, which lie end to end. Rank i's send_counts[j] must equal rank j's
 * recv_counts[i]. */
fusecomm_status fusecomm_alltoallv(fusecomm_comm* comm, const void* in, const size_t* send_counts,
                                   void* out, const size_t* recv_counts, fusecomm_dtype dtype,
                                   const fusecomm_call_options* options,
                                   fusecomm_request** request);

/* Completes once every rank has reached it, and after this rank's earlier collectives. */
fusecomm_status fusecomm_barrier(fusecomm_comm* comm, const fusecomm_call_options* options,
                                 fusecomm_request** request);

/* Sends and recvs match in order for each peer and tag, outside the order of the collectives, and
 * any thread may post them. A tag is not negative. A send may complete before its recv is posted,
 * but need not: post both halves of an exchange before waiting for either. A message may be shorter
 * than its recv; a longer one writes nothing and fails the communicator. */
enum { FUSECOMM_ANY_SOURCE = -1 };

typedef struct fusecomm_receipt {
  size_t bytes;
  int source;
} fusecomm_receipt;

fusecomm_status fusecomm_send(fusecomm_comm* comm, const void* data, size_t count,
                              fusecomm_dtype dtype, int peer, int64_t tag,
                              const fusecomm_call_options* options, fusecomm_request** request);

/* `receipt` may be NULL; otherwise it is filled in by the time that the request completes. */
fusecomm_status fusecomm_recv(fusecomm_comm* comm, void* data, size_t count, fusecomm_dtype dtype,
                              int peer, int64_t tag, fusecomm_receipt* receipt,
                              const fusecomm_call_options* options, fusecomm_request** request);

typedef struct fusecomm_message {
  int32_t is_send; /* Otherwise a recv. */
  int32_t peer;
  int64_t tag;
  void* data;
  size_t count;
  fusecomm_dtype dtype;
  fusecomm_receipt* receipt; /* For a recv; may be NULL. */
} fusecomm_message;

/* Posts all the messages together, as one request. */
fusecomm_status fusecomm_send_recv(fusecomm_comm* comm, const fusecomm_message* messages,
                                   size_t count, const fusecomm_call_options* options,
                                   fusecomm_request** request);

#ifdef __cplusplus
}
#endif

#endif
