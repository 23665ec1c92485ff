/* Looking into a communicator: its last calls, its counters, and whether it has SHARP. Each call is
 * local, works from any thread, and works after a failure too.
 */
#ifndef FUSECOMM_INSPECT_H_
#define FUSECOMM_INSPECT_H_

#include "fusecomm/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* This rank's last 64 calls, one a line, oldest first, each "done", "pending" or "failed". The text
 * is valid until this thread's next call of this function. */
fusecomm_status fusecomm_comm_last_calls(const fusecomm_comm* comm, const char** text);

/* Since creation, with the library's own calls. */
typedef struct fusecomm_counters {
  size_t struct_size;
  uint64_t collectives;
  uint64_t collective_bytes; /* Their counts times their element sizes. */
  uint64_t messages;         /* Sends and recvs. */
  uint64_t message_bytes;
  uint64_t fused_collectives; /* Buckets of syncs and queues, */
  uint64_t fused_tensors;     /* and the tensors in them. */
  double fusion_ratio;        /* Tensors a bucket; 0 without any. */
  /* The rank that this one has waited for most, or -1, and for how long. Waits under 10 ms may be
   * missed. Across hosts, that rank may only be passing on the delay of another. */
  double slowest_rank_seconds;
  int32_t slowest_rank;
  int32_t reserved;
  uint64_t network_bytes; /* What this rank has sent to other hosts from host memory. */
} fusecomm_counters;

fusecomm_status fusecomm_comm_get_counters(const fusecomm_comm* comm, fusecomm_counters* counters);

typedef int32_t fusecomm_evidence;
enum { FUSECOMM_NO = 0, FUSECOMM_YES = 1, FUSECOMM_UNKNOWN = 2 };

typedef struct fusecomm_sharp_status {
  size_t struct_size;
  fusecomm_sharp requested; /* Off, auto or require. */
  /* Yes only if NCCL named a switch algorithm on every rank, for some size that was probed. */
  fusecomm_evidence active;
  fusecomm_evidence nvls; /* Whether NVLink SHARP has been used, which needs no asking. */
  int32_t reserved;
  uint64_t in_switch; /* Collectives since the probe that used it, */
  uint64_t fallbacks; /* and, if it is active, those that did not. */
  /* Why it is not active, or not for a default bucket, or why calls fell back; otherwise empty.
   * Valid until this thread's next call of this function. */
  const char* reason;
  /* `active` is about all-reduce, except in a sharding group, where it takes both of these. */
  fusecomm_evidence reduce_scatter;
  fusecomm_evidence all_gather;
  /* From which size and up to which it is active, of the powers of two from 1 KiB to 32 MiB. */
  uint64_t smallest_bytes;
  uint64_t largest_bytes;
} fusecomm_sharp_status;

fusecomm_status fusecomm_comm_get_sharp(const fusecomm_comm* comm, fusecomm_sharp_status* status);

/* The evidence of SHARP comes from a profiler, which NCCL looks for only once. Call this before the
 * process starts NCCL in any other way. If NCCL_NET_PLUGIN is set, this also sets
 * NCCL_NET_PLUGIN_REF_COUNT, without which NCCL forgets it when a communicator ends. */
void fusecomm_offer_profiler(void);

/* When a communicator fails with work on a GPU, streams that wait for that work go on with NaN.
 * From before then until that communicator is destroyed or has shrunk, this returns its failure,
 * and the float at `*failed` is 1 instead of 0. So gate an optimizer's kernels on that float, which
 * the GPU `ordinal` can read; or synchronise the stream, and then call this. `*failed` is NULL if
 * the library has not used that GPU; `failed` itself may be. Never waits. */
fusecomm_status fusecomm_gpu_check(int ordinal, const float** failed);

#ifdef __cplusplus
}
#endif
#endif
