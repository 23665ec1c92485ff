/** @file
 * Collectives, and send and recv.
 *
 * Counts are in elements and may be 0; buffers may have any alignment. `in` and `out` must not
 * overlap, except as each call allows for working in place. A buffer that a rank does not use may
 * be NULL there.
 *
 * Ranks compare the collective, memory, count, dtype, op, root, scale and label of every call, and
 * a difference is FUSECOMM_MISMATCH on all of them. On host memory every element is reduced in one
 * fixed order, so all ranks get the same bits, however the data is cut into calls.
 *
 * Device memory has further rules:
 *
 * - The fixed order is kept only with the communicator's option `reproducible`.
 * - Operations run one after another on the communicator's stream, so both halves of an exchange
 *   belong in one fusecomm_send_recv().
 * - Messages need a named peer. They meet in order, and must then have equal tags and lengths.
 * - Buffers that are reduced must be aligned to their element.
 * - Failed work fills its outputs with NaN.
 * - A call that is captured in a graph is not compared and has no deadline.
 * - A blocking call blocks the host; fusecomm_stream_wait() avoids that. */
#ifndef FUSECOMM_COLLECTIVES_H_
#define FUSECOMM_COLLECTIVES_H_

#include "fusecomm/comm.h"
#include "fusecomm/request.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Options of one collective, send or recv. */
typedef struct fusecomm_call_options {
  size_t struct_size;     /**< The sizeof of this struct. */
  fusecomm_memory memory; /**< Where the buffers lie. Default: on the host. */
  int32_t reserved;       /**< Leave it 0. */
  void* stream;      /**< For device memory: the cudaStream_t on which the buffers become ready. */
  double scale;      /**< Multiplies a sum or average of floats. 0 means no scaling. */
  const char* label; /**< Tells calls of equal shape apart, so that swapping them is an error. */
  double timeout_seconds; /**< The longest wait. Default: the communicator's. */
  /** If nonzero, a message of another dtype than its recv is FUSECOMM_MISMATCH. */
  int32_t same_dtype;
  /** If nonzero, a message that is shorter than its recv is FUSECOMM_MISMATCH. */
  int32_t same_count;
  /** For scatterv and alltoallv: the element of `in` at which each rank's part starts. With NULL
   * the parts lie end to end. */
  const size_t* in_displacements;
  /** For all_gatherv, gatherv and alltoallv: the same for `out`. What lies between the parts is
   * left alone. */
  const size_t* out_displacements;
  /** Puts a call on host memory in the urgent lane, which the communicator's options must ask for.
   * The lane has its own order, so its calls do not wait for the others. All ranks must mark a
   * call alike, and an urgent send meets only an urgent recv. */
  int32_t urgent;
  int32_t unused; /**< Must be 0. */
} fusecomm_call_options;

/** Combines all ranks' buffers element by element, and gives every rank the result.
 * @param comm The communicator.
 * @param in This rank's elements.
 * @param out Receives the result. It may be `in`.
 * @param count The number of elements in each buffer.
 * @param dtype The type of the elements.
 * @param op How to combine them.
 * @param options The call's options, or NULL.
 * @param request Receives the handle of the call, which runs in the background. With NULL it
 *   blocks. */
fusecomm_status fusecomm_all_reduce(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                    fusecomm_dtype dtype, fusecomm_op op,
                                    const fusecomm_call_options* options,
                                    fusecomm_request** request);

/** Like fusecomm_all_reduce(), but only one rank gets the result.
 * @param out Receives the result on the root. It may be `in`.
 * @param root The rank that gets the result.
 * @param comm,in,count,dtype,op,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_reduce(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                fusecomm_dtype dtype, fusecomm_op op, int root,
                                const fusecomm_call_options* options, fusecomm_request** request);

/** Combines all ranks' buffers, and gives each rank one part of the result.
 * @param in A part for each rank, in rank order.
 * @param out Receives this rank's part of the result. It may be that part of `in`.
 * @param count The number of elements in one part.
 * @param comm,dtype,op,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_reduce_scatter(fusecomm_comm* comm, const void* in, void* out,
                                        size_t count, fusecomm_dtype dtype, fusecomm_op op,
                                        const fusecomm_call_options* options,
                                        fusecomm_request** request);

/** Like fusecomm_reduce_scatter(), with parts of different lengths.
 * @param counts The number of elements in each rank's part. Every rank passes the same list.
 * @param comm,in,out,dtype,op,options,request As for fusecomm_reduce_scatter(). */
fusecomm_status fusecomm_reduce_scatterv(fusecomm_comm* comm, const void* in, void* out,
                                         const size_t* counts, fusecomm_dtype dtype, fusecomm_op op,
                                         const fusecomm_call_options* options,
                                         fusecomm_request** request);

/** Gives every rank the elements of all ranks.
 * @param in This rank's part. It may be its own place in `out`.
 * @param out Receives every rank's part, in rank order.
 * @param count The number of elements in one part.
 * @param comm,dtype,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_all_gather(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                    fusecomm_dtype dtype, const fusecomm_call_options* options,
                                    fusecomm_request** request);

/** Like fusecomm_all_gather(), with parts of different lengths.
 * @param counts The number of elements in each rank's part. Every rank passes the same list.
 * @param comm,in,out,dtype,options,request As for fusecomm_all_gather(). */
fusecomm_status fusecomm_all_gatherv(fusecomm_comm* comm, const void* in, void* out,
                                     const size_t* counts, fusecomm_dtype dtype,
                                     const fusecomm_call_options* options,
                                     fusecomm_request** request);

/** Gives every rank the elements of one rank.
 * @param in The elements, on the root.
 * @param out Receives them. It may be `in`.
 * @param root The rank that has them.
 * @param comm,count,dtype,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_broadcast(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                   fusecomm_dtype dtype, int root,
                                   const fusecomm_call_options* options,
                                   fusecomm_request** request);

/** Like fusecomm_all_gather(), but only one rank gets the result.
 * @param root The rank that gets it. The others need no `out`.
 * @param comm,in,out,count,dtype,options,request As for fusecomm_all_gather(). */
fusecomm_status fusecomm_gather(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                fusecomm_dtype dtype, int root,
                                const fusecomm_call_options* options, fusecomm_request** request);

/** Like fusecomm_gather(), with parts of different lengths.
 * @param count The number of elements in this rank's part.
 * @param counts On the root, every rank's `count`. The others may pass NULL.
 * @param comm,in,out,dtype,root,options,request As for fusecomm_gather(). */
fusecomm_status fusecomm_gatherv(fusecomm_comm* comm, const void* in, size_t count, void* out,
                                 const size_t* counts, fusecomm_dtype dtype, int root,
                                 const fusecomm_call_options* options, fusecomm_request** request);

/** Gives each rank one part of the root's buffer.
 * @param in On the root, a part for each rank, in rank order.
 * @param out Receives this rank's part. On the root it may be that part of `in`.
 * @param count The number of elements in one part.
 * @param root The rank that has the parts.
 * @param comm,dtype,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_scatter(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                 fusecomm_dtype dtype, int root,
                                 const fusecomm_call_options* options, fusecomm_request** request);

/** Like fusecomm_scatter(), with parts of different lengths.
 * @param counts On the root, every rank's `count`. The others may pass NULL.
 * @param count The number of elements in this rank's part.
 * @param comm,in,out,dtype,root,options,request As for fusecomm_scatter(). */
fusecomm_status fusecomm_scatterv(fusecomm_comm* comm, const void* in, const size_t* counts,
                                  void* out, size_t count, fusecomm_dtype dtype, int root,
                                  const fusecomm_call_options* options, fusecomm_request** request);

/** Sends a different part from each rank to each rank.
 * @param in A part for each rank, in rank order.
 * @param out Receives a part from each rank, in rank order.
 * @param count The number of elements in one part.
 * @param comm,dtype,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_alltoall(fusecomm_comm* comm, const void* in, void* out, size_t count,
                                  fusecomm_dtype dtype, const fusecomm_call_options* options,
                                  fusecomm_request** request);

/** Like fusecomm_alltoall(), with parts of different lengths.
 * @param send_counts The number of elements for each rank.
 * @param recv_counts The number from each rank. Rank j's entry i must equal rank i's
 *   send_counts[j].
 * @param comm,in,out,dtype,options,request As for fusecomm_alltoall(). */
fusecomm_status fusecomm_alltoallv(fusecomm_comm* comm, const void* in, const size_t* send_counts,
                                   void* out, const size_t* recv_counts, fusecomm_dtype dtype,
                                   const fusecomm_call_options* options,
                                   fusecomm_request** request);

/** Completes once every rank has reached it, and after this rank's earlier collectives.
 * @param comm,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_barrier(fusecomm_comm* comm, const fusecomm_call_options* options,
                                 fusecomm_request** request);

enum {
  FUSECOMM_ANY_SOURCE = -1 /**< As the `peer` of a recv, takes a message from any rank. */
};

/** What a recv has received. */
typedef struct fusecomm_receipt {
  size_t bytes; /**< The length of the message. */
  int source;   /**< The rank that sent it. */
} fusecomm_receipt;

/** Sends a message to one rank. Sends and recvs match in order for each peer and tag, outside the
 * order of the collectives, and any thread may post them. A send may complete before its recv is
 * posted, but need not, so post both halves of an exchange before waiting for either.
 * @param data The elements to send.
 * @param count Their number.
 * @param peer The rank to send to.
 * @param tag A number, not negative, that the recv must give too.
 * @param comm,dtype,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_send(fusecomm_comm* comm, const void* data, size_t count,
                              fusecomm_dtype dtype, int peer, int64_t tag,
                              const fusecomm_call_options* options, fusecomm_request** request);

/** Receives a message from fusecomm_send(). The message may be shorter than the buffer. A longer
 * one writes nothing, and fails the communicator.
 * @param data Receives the elements.
 * @param count The number of elements that it has room for.
 * @param peer The rank to receive from, or FUSECOMM_ANY_SOURCE.
 * @param tag The tag of the send.
 * @param receipt NULL, or a receipt that is filled in by the time that the call completes.
 * @param comm,dtype,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_recv(fusecomm_comm* comm, void* data, size_t count, fusecomm_dtype dtype,
                              int peer, int64_t tag, fusecomm_receipt* receipt,
                              const fusecomm_call_options* options, fusecomm_request** request);

/** One send or recv of fusecomm_send_recv(). */
typedef struct fusecomm_message {
  int32_t is_send;           /**< Nonzero for a send, and 0 for a recv. */
  int32_t peer;              /**< The other rank. */
  int64_t tag;               /**< As for fusecomm_send(). */
  void* data;                /**< The buffer. */
  size_t count;              /**< The number of elements in it. */
  fusecomm_dtype dtype;      /**< Their type. */
  fusecomm_receipt* receipt; /**< As for fusecomm_recv(). It may be NULL. */
} fusecomm_message;

/** Posts several sends and recvs together, as one request.
 * @param messages The sends and recvs.
 * @param count Their number.
 * @param comm,options,request As for fusecomm_all_reduce(). */
fusecomm_status fusecomm_send_recv(fusecomm_comm* comm, const fusecomm_message* messages,
                                   size_t count, const fusecomm_call_options* options,
                                   fusecomm_request** request);

#ifdef __cplusplus
}
#endif

#endif
