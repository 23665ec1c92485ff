/** @file
 * Looking into a communicator: its last calls, its counters, and whether it has SHARP.
 *
 * Each call is local, works from any thread, and works after a failure too. */
#ifndef FUSECOMM_INSPECT_H_
#define FUSECOMM_INSPECT_H_

#include "fusecomm/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Lists this rank's last 64 calls, one a line, oldest first, each "done", "pending" or "failed".
 * @param comm The communicator.
 * @param text Receives the list, which is valid until this thread's next call of this function. */
fusecomm_status fusecomm_comm_last_calls(const fusecomm_comm* comm, const char** text);

/** What this rank has done since the communicator was created. The library's own calls count
 * too. */
typedef struct fusecomm_counters {
  size_t struct_size;         /**< The sizeof of this struct. */
  uint64_t collectives;       /**< The number of collectives. */
  uint64_t collective_bytes;  /**< Their counts times their element sizes. */
  uint64_t messages;          /**< The number of sends and recvs. */
  uint64_t message_bytes;     /**< Their total size. */
  uint64_t fused_collectives; /**< The buckets of syncs and queues that were reduced. */
  uint64_t fused_tensors;     /**< The tensors in those buckets. */
  double fusion_ratio;        /**< The mean number of tensors in one; 0 without any. */
  /** How long this rank has waited for `slowest_rank`. Waits under 10 ms may be missed. */
  double slowest_rank_seconds;
  /** The rank that this one has waited for most, or -1. Across hosts, that rank may only be passing
   * on the delay of another. */
  int32_t slowest_rank;
  int32_t reserved;       /**< Leave it 0. */
  uint64_t network_bytes; /**< What this rank has sent to other hosts from host memory. */
} fusecomm_counters;

/** Reads this rank's counters.
 * @param comm The communicator.
 * @param counters Receives them. Set its `struct_size` first. */
fusecomm_status fusecomm_comm_get_counters(const fusecomm_comm* comm, fusecomm_counters* counters);

/** What NCCL's own reports show about the use of a feature. */
typedef int32_t fusecomm_evidence;
enum {
  FUSECOMM_NO = 0,     /**< It is not used. */
  FUSECOMM_YES = 1,    /**< It is used. */
  FUSECOMM_UNKNOWN = 2 /**< There is no evidence either way. */
};

/** Whether reductions happen in the switch. A "probe" of several sizes finds that out at
 * creation. */
typedef struct fusecomm_sharp_status {
  size_t struct_size;       /**< The sizeof of this struct. */
  fusecomm_sharp requested; /**< What was asked for: off, auto or require. */
  /** Yes only if NCCL named a switch algorithm on every rank, for some size that was probed. This
   * is about all-reduce, except in a sharding group, where both `reduce_scatter` and `all_gather`
   * must be yes. */
  fusecomm_evidence active;
  fusecomm_evidence nvls; /**< Whether NVLink SHARP has been used, which needs no asking. */
  int32_t reserved;       /**< Leave it 0. */
  uint64_t in_switch;     /**< The collectives since the probe that used the switch. */
  uint64_t fallbacks;     /**< If SHARP is active, those that did not. */
  /** Why it is not active, or not for a default bucket, or why calls fell back; otherwise empty.
   * Valid until this thread's next call of this function. */
  const char* reason;
  fusecomm_evidence reduce_scatter; /**< Whether reduce-scatter uses the switch. */
  fusecomm_evidence all_gather;     /**< Whether all-gather does. */
  /** The smallest size at which it is active, of the powers of two from 1 KiB to 32 MiB. */
  uint64_t smallest_bytes;
  uint64_t largest_bytes; /**< The largest such size. */
} fusecomm_sharp_status;

/** Reports whether a communicator uses SHARP.
 * @param comm The communicator.
 * @param status Receives the report. Set its `struct_size` first. */
fusecomm_status fusecomm_comm_get_sharp(const fusecomm_comm* comm, fusecomm_sharp_status* status);

/** The evidence of SHARP comes from a profiler, which NCCL looks for only once. Call this before
 * the process starts NCCL in any other way. If NCCL_NET_PLUGIN is set, this also sets
 * NCCL_NET_PLUGIN_REF_COUNT, without which NCCL forgets it when a communicator ends. */
void fusecomm_offer_profiler(void);

/** Returns the failure of a communicator that had work on a GPU. It never waits.
 *
 * Streams that wait for failed work go on with NaN. The failure is reported here from before then,
 * until that communicator is destroyed or has shrunk. So synchronise the stream and then call
 * this, or make the optimizer's kernels depend on the float at `*failed`.
 * @param ordinal The GPU's number in CUDA.
 * @param failed Unless it is NULL, receives the address of a float that the GPU can read, which is
 *   1 during a failure and otherwise 0. The address is NULL if the library has not used that
 *   GPU. */
fusecomm_status fusecomm_gpu_check(int ordinal, const float** failed);

#ifdef __cplusplus
}
#endif
#endif
