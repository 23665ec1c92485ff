/** @file
 * Copies of the ranks' state in each other's memory, for rolling back after a death.
 *
 * A rank's state is a list of blocks in host memory. A block that several ranks have alike is not
 * sent. Any other is copied to a rank on another host, or to another rank if there is one host. A
 * commit counts once all ranks have their part, and the one before it is kept until then. */
#ifndef FUSECOMM_SNAPSHOT_H_
#define FUSECOMM_SNAPSHOT_H_

#include "fusecomm/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

/** One process's share of the copies, for one thread at a time. It outlasts communicators. */
typedef struct fusecomm_snapshots fusecomm_snapshots;

/** Creates this process's snapshots, with no commit yet. Local.
 * @param snapshots Receives them. */
fusecomm_status fusecomm_snapshots_create(fusecomm_snapshots** snapshots);

/** Frees this process's snapshots. Local.
 * @param snapshots The snapshots, or NULL. */
void fusecomm_snapshots_destroy(fusecomm_snapshots* snapshots);

/** Copies a block for the next commit. Local.
 * @param snapshots The snapshots.
 * @param index The block's position in this rank's list. 0 begins a new list.
 * @param data,bytes The block, and its size. */
fusecomm_status fusecomm_snapshots_add(fusecomm_snapshots* snapshots, size_t index,
                                       const void* data, size_t bytes);

/** Makes the blocks that were added the last commit. Collective. If it fails,
 * fusecomm_snapshots_recover() decides whether this commit counts.
 * @param snapshots The snapshots.
 * @param comm The ranks that keep each other's copies. */
fusecomm_status fusecomm_snapshots_commit(fusecomm_snapshots* snapshots, fusecomm_comm* comm);

/** Agrees on the last commit, and copies its blocks anew. Collective. Returns FUSECOMM_STATE_LOST
 * if no rank has one of the blocks.
 * @param snapshots The snapshots.
 * @param comm A communicator that shrinking, growing or joining has given. Call this for each. */
fusecomm_status fusecomm_snapshots_recover(fusecomm_snapshots* snapshots, fusecomm_comm* comm);

/** A description of the last commit. */
typedef struct fusecomm_commit_info {
  size_t struct_size; /**< The sizeof of this struct. */
  uint64_t number;    /**< Its number, from 1. It is 0 if there is no commit. */
  /** How many ranks made it. Blocks are addressed by the ranks' numbers of that time. */
  int32_t ranks;
  /** The number that the caller had then, or the process that it replaces; otherwise -1. */
  int32_t former_rank;
  size_t bytes_held; /**< The memory that the snapshots take in this process. */
} fusecomm_commit_info;

/** Describes the last commit. Local.
 * @param snapshots The snapshots.
 * @param comm The present communicator.
 * @param info Receives the description. Set its `struct_size` first. */
fusecomm_status fusecomm_snapshots_info(const fusecomm_snapshots* snapshots,
                                        const fusecomm_comm* comm, fusecomm_commit_info* info);

/** Returns how many blocks a rank has in the last commit, or 0 if there was no such rank. Local.
 * @param snapshots The snapshots.
 * @param rank The rank's number at that commit. */
size_t fusecomm_snapshots_block_count(const fusecomm_snapshots* snapshots, int rank);

/** A description of a block. */
typedef struct fusecomm_block_info {
  size_t struct_size;   /**< The sizeof of this struct. */
  size_t bytes;         /**< Its size. */
  uint64_t fingerprint; /**< A hash of its contents, so equal blocks have equal ones. */
} fusecomm_block_info;

/** Describes a block of the last commit. Local.
 * @param snapshots The snapshots.
 * @param rank,index The rank's number at that commit, and the block's position in its list.
 * @param info Receives the description. Set its `struct_size` first. */
fusecomm_status fusecomm_snapshots_block(const fusecomm_snapshots* snapshots, int rank,
                                         size_t index, fusecomm_block_info* info);

/** A block to read from the last commit. */
typedef struct fusecomm_block_read {
  int32_t rank;     /**< The number, at that commit, of the rank that added it. */
  int32_t reserved; /**< Leave it 0. */
  size_t index;     /**< Its position in that rank's list. */
  void* into;       /**< Receives the block, and must have room for it. */
} fusecomm_block_read;

/** Reads blocks of the last commit. Collective.
 * @param snapshots The snapshots.
 * @param comm The present communicator.
 * @param reads Whichever blocks this rank wants, of any rank.
 * @param count Their number, which may be 0. */
fusecomm_status fusecomm_snapshots_read(const fusecomm_snapshots* snapshots, fusecomm_comm* comm,
                                        const fusecomm_block_read* reads, size_t count);

#ifdef __cplusplus
}
#endif

#endif
