/** @file
 * Going on after a rank's death, and taking in a new process. See also fusecomm_comm_shrink().
 *
 * Where one of these gives a new communicator, it replaces the old one, which is then only good
 * for destroying. Ranks keep their order. */
#ifndef FUSECOMM_RECOVERY_H_
#define FUSECOMM_RECOVERY_H_

#include "fusecomm/sync.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Like fusecomm_comm_shrink(), but the listed ranks count as dead, and do not call it. If they
 * live, it is for the caller to see that they do not go on too.
 * @param ranks The ranks to leave out. All callers give the same list.
 * @param count The length of the list.
 * @param comm,wait_seconds,options,shrunk As for fusecomm_comm_shrink(). */
fusecomm_status fusecomm_comm_exclude(fusecomm_comm* comm, const int* ranks, size_t count,
                                      double wait_seconds, const fusecomm_comm_options* options,
                                      fusecomm_comm** shrunk);

/** Aborts a communicator and every group that was made from it, directly or not. Ranks that wait in
 * such a group then come to shrink `comm` too, after which the groups are only good for
 * destroying. No other thread may shrink, grow or destroy one of them meanwhile.
 * @param comm,reason As for fusecomm_comm_abort(). */
fusecomm_status fusecomm_comm_abort_with_groups(fusecomm_comm* comm, const char* reason);

/** Returns the number that a rank had before any shrinking, or that it was given on joining.
 * @param comm The communicator.
 * @param rank The rank's present number. If there is no such rank, the result is -1. */
int fusecomm_comm_original_rank(const fusecomm_comm* comm, int rank);

/** Votes on whether a step counts. Collective. Ranks that go on get the same answer, whoever dies
 * meanwhile.
 *
 * If `comm` has lost a rank, timed out or been aborted, now or earlier, this shrinks it. So after
 * such an error, call this with a vote of 0. A rank may get 1 and a new communicator, while one
 * that was a step ahead gets 0 for its next step: both have then counted the same steps. On a GPU,
 * vote once the stream has finished and fusecomm_gpu_check() has returned FUSECOMM_OK.
 * @param comm The communicator.
 * @param yes This rank's vote, nonzero for yes. It becomes 1 if all voted yes, and otherwise 0.
 * @param wait_seconds As for fusecomm_comm_shrink().
 * @param shrunk Receives the new communicator, or NULL if `comm` still works. */
fusecomm_status fusecomm_comm_agree(fusecomm_comm* comm, int* yes, double wait_seconds,
                                    fusecomm_comm** shrunk);

/** Creates a sync like an old one on another communicator. Collective on that one, where a new rank
 * calls fusecomm_sync_create() instead. If the option `sharding` does not divide the number of
 * ranks, the largest number below it that does takes its place, and a new rank must give that.
 * @param sync The old sync, whose tensors and options are taken. Destroy it afterwards.
 * @param comm The ranks to average over from now on.
 * @param moved Receives the new sync. It has new views and groups, nothing bound, and a copy of
 *   the parameters as they are. After a gathering that failed, only this rank's shard of them is
 *   good, and on a GPU not even that. */
fusecomm_status fusecomm_sync_move(fusecomm_sync* sync, fusecomm_comm* comm, fusecomm_sync** moved);

/** Like fusecomm_sync_move(), with another `sharding`. The caller must fetch the optimizer's state
 * for the new shards, as with fusecomm_snapshots_read().
 * @param sharding The new value of the option, which must divide the size of `comm`.
 * @param sync,comm,moved As for fusecomm_sync_move(). The sync must have been created with
 *   `sharding`. */
fusecomm_status fusecomm_sync_reshard(fusecomm_sync* sync, fusecomm_comm* comm, int sharding,
                                      fusecomm_sync** moved);

/** How a new process, the "joiner", finds a running job and is admitted. Both sides use this. */
typedef struct fusecomm_join_options {
  size_t struct_size; /**< The sizeof of this struct. */
  /** The host:port of any of the job's hosts, with commas between. Ranks listen on the first one's
   * port. Default: the variable FUSECOMM_JOIN, or else the launcher's rendezvous. */
  const char* addresses;
  /** What a joiner must know. There must be one. Default: the variable FUSECOMM_SECRET. */
  const char* secret;
  const char* plan; /**< Any text that describes the job. A joiner with another text is refused. */
  /** If nonzero, the joiner takes a lost rank's original number and its place in the order. That is
   * the number that its launcher gave it if that is vacant, or else the lowest vacant one. With
   * none vacant, it becomes the last rank. */
  int32_t replace;
  int32_t reserved; /**< Leave it 0. */
} fusecomm_join_options;

/** Listens for joiners on behalf of one rank. */
typedef struct fusecomm_listener fusecomm_listener;

/** Starts listening for joiners. Local, after start-up. Every rank should have a listener, so that
 * joiners find the job whoever dies.
 * @param options Where to listen and whom to admit, or NULL.
 * @param listener Receives the listener. */
fusecomm_status fusecomm_listener_create(const fusecomm_join_options* options,
                                         fusecomm_listener** listener);

/** Stops listening.
 * @param listener The listener, or NULL. */
void fusecomm_listener_destroy(fusecomm_listener* listener);

/** Returns 1 if fusecomm_comm_grow() would now admit a process, and otherwise 0. Local, and never
 * waits.
 * @param listener This rank's listener. NULL gives 0. */
int fusecomm_listener_has_joiner(fusecomm_listener* listener);

/** Admits a joiner, if one is waiting. Collective, with no request pending. Call it now and then,
 * because it takes a few calls to greet and admit one. Without a joiner it costs one small
 * all-reduce.
 * @param comm The communicator.
 * @param listener This rank's listener, or NULL.
 * @param wait_seconds As for fusecomm_comm_shrink().
 * @param grown Receives NULL, or a new communicator. That has the joiner as one of its ranks,
 *   unless the joiner has failed meanwhile. */
fusecomm_status fusecomm_comm_grow(fusecomm_comm* comm, fusecomm_listener* listener,
                                   double wait_seconds, fusecomm_comm** grown);

/** Joins a running job, and waits until a rank admits this process. FUSECOMM_PEER_LOST means that
 * no rank has listened for 5 s, and FUSECOMM_MISMATCH that the process was refused.
 * @param job How to find the job, or NULL.
 * @param options The communicator's settings, or NULL. Their timeout limits the wait. The rank,
 *   the world size and the ways of starting up must be zero.
 * @param comm Receives the communicator. */
fusecomm_status fusecomm_comm_join(const fusecomm_join_options* job,
                                   const fusecomm_comm_options* options, fusecomm_comm** comm);

/** In a spare of `fusecomm run`, it waits until a rank is lost, and then sets FUSECOMM_RANK,
 * FUSECOMM_LOCAL_RANK and FUSECOMM_JOIN with setenv(). Any other process returns at once.
 * fusecomm_comm_join() begins with it. */
fusecomm_status fusecomm_await_rank(void);

/** Tells `fusecomm run` that the job has failed for good, so that it replaces no more ranks. */
fusecomm_status fusecomm_give_up(void);

#ifdef __cplusplus
}
#endif

#endif
