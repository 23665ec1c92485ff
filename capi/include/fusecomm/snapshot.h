/* Copies of the ranks' state in each other's memory, for rolling back after a death.
 *
 * A rank's state is a list of blocks in host memory. A block that several ranks have alike is not
 * sent. Any other is copied to a rank on another host, or to another rank if there is one host. A
 * commit counts once all ranks have their part, and the one before it is kept until then.
 */
#ifndef FUSECOMM_SNAPSHOT_H_
#define FUSECOMM_SNAPSHOT_H_

#include "fusecomm/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One for each process, for one thread at a time. It outlasts communicators. */
typedef struct fusecomm_snapshots fusecomm_snapshots;

fusecomm_status fusecomm_snapshots_create(fusecomm_snapshots** snapshots);
void fusecomm_snapshots_destroy(fusecomm_snapshots* snapshots);

/* Local. Copies a block for the next commit. `index` counts from 0, which begins a new list. */
fusecomm_status fusecomm_snapshots_add(fusecomm_snapshots* snapshots, size_t index,
                                       const void* data, size_t bytes);

/* Collective. Makes the blocks that were added the last commit. After a failure it is for
 * fusecomm_snapshots_recover() to say whether this one counts. */
fusecomm_status fusecomm_snapshots_commit(fusecomm_snapshots* snapshots, fusecomm_comm* comm);

/* Collective, on each communicator that shrinking, growing or joining has given. The ranks agree on
 * the last commit and copy its blocks anew. FUSECOMM_STATE_LOST if no rank has one of them. */
fusecomm_status fusecomm_snapshots_recover(fusecomm_snapshots* snapshots, fusecomm_comm* comm);

typedef struct fusecomm_commit_info {
  size_t struct_size;
  uint64_t number;     /* From 1; 0 if there is no commit. */
  int32_t ranks;       /* How many made it. The functions below take their numbers of that time. */
  int32_t former_rank; /* Of the caller, or of the process that it replaces; otherwise -1. */
  size_t bytes_held;   /* The memory that the snapshots take in this process. */
} fusecomm_commit_info;

/* Local, as are the next two. They are about the last commit. */
fusecomm_status fusecomm_snapshots_info(const fusecomm_snapshots* snapshots,
                                        const fusecomm_comm* comm, fusecomm_commit_info* info);

/* 0 if there was no such rank. */
size_t fusecomm_snapshots_block_count(const fusecomm_snapshots* snapshots, int rank);

typedef struct fusecomm_block_info {
  size_t struct_size;
  size_t bytes;
  uint64_t fingerprint; /* Equal blocks have equal ones. */
} fusecomm_block_info;

fusecomm_status fusecomm_snapshots_block(const fusecomm_snapshots* snapshots, int rank,
                                         size_t index, fusecomm_block_info* info);

typedef struct fusecomm_block_read {
  int32_t rank;
  int32_t reserved;
  size_t index;
  void* into; /* With room for the block. */
} fusecomm_block_read;

/* Collective. Each rank reads whichever blocks it likes, of any rank, or none. */
fusecomm_status fusecomm_snapshots_read(const fusecomm_snapshots* snapshots, fusecomm_comm* comm,
                                        const fusecomm_block_read* reads, size_t count);

#ifdef __cplusplus
}
#endif

#endif
