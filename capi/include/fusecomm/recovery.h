/* Going on after a rank's death, and taking in a new process. See also fusecomm_comm_shrink().
 *
 * Where one of these gives a new communicator, it replaces the old one, which is then only good for
 * destroying. Ranks keep their order. `wait_seconds` is as for fusecomm_comm_shrink().
 */
#ifndef FUSECOMM_RECOVERY_H_
#define FUSECOMM_RECOVERY_H_

#include "fusecomm/sync.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Like fusecomm_comm_shrink(), but `ranks` count as dead, and do not call it. All others give the
 * same list. If those ranks live, it is for the caller to see that they do not go on too. */
fusecomm_status fusecomm_comm_exclude(fusecomm_comm* comm, const int* ranks, size_t count,
                                      double wait_seconds, const fusecomm_comm_options* options,
                                      fusecomm_comm** shrunk);

/* Like fusecomm_comm_abort(), and also for every group that was made from `comm`, directly or not.
 * Ranks that wait in such a group then come to shrink `comm` too, which ends the groups: they are
 * only good for destroying. Not while another thread shrinks, grows or destroys one of them. */
fusecomm_status fusecomm_comm_abort_with_groups(fusecomm_comm* comm, const char* reason);

/* The number that `rank` had before any shrinking, or that it was given on joining; or -1. */
int fusecomm_comm_original_rank(const fusecomm_comm* comm, int rank);

/* Collective; for deciding whether a step counts. `*yes` is this rank's vote, and becomes 1 if all
 * voted so. Ranks that go on get the same answer, whoever dies meanwhile.
 *
 * If `comm` has lost a rank, timed out or been aborted, now or earlier, this shrinks it; otherwise
 * `*shrunk` is NULL. So after such an error, call this with 0. A rank may get 1 and a new
 * communicator, while one that was a step ahead gets 0 for its next step: both have then counted
 * the same steps. On a GPU, vote once the stream has finished and fusecomm_gpu_check() is content.
 */
fusecomm_status fusecomm_comm_agree(fusecomm_comm* comm, int* yes, double wait_seconds,
                                    fusecomm_comm** shrunk);

/* Collective on `comm`. Creates there a sync with the tensors and options that `sync` was created
 * with, which averages over the ranks of `comm`. A new rank calls fusecomm_sync_create() instead.
 * It has new views and groups, nothing bound, and a copy of the parameters as they are: of a
 * gathering that has failed, only this rank's shard is good, and on a GPU not even that. Destroy
 * the old one afterwards. If its `sharding` does not divide the ranks, the largest number below it
 * that does takes its place, which is then also the one for a new rank to give. */
fusecomm_status fusecomm_sync_move(fusecomm_sync* sync, fusecomm_comm* comm, fusecomm_sync** moved);

/* The same with another `sharding`, which must divide the ranks of `comm`. The optimizer's state
 * for the new shards is the caller's to fetch, as with fusecomm_snapshots_read(). */
fusecomm_status fusecomm_sync_reshard(fusecomm_sync* sync, fusecomm_comm* comm, int sharding,
                                      fusecomm_sync** moved);

typedef struct fusecomm_join_options {
  size_t struct_size;
  /* host:port of any of the job's hosts, with commas between. Ranks listen on the first one's port.
   * Default: FUSECOMM_JOIN, or else the launcher's rendezvous. */
  const char* addresses;
  const char* secret; /* Needed. Default: FUSECOMM_SECRET. */
  const char* plan;   /* Any text. A joiner with another is refused. */
  /* The joiner takes a lost rank's original number, and its place in the order: the number that its
   * launcher gave it if that is vacant, or else the lowest. With none vacant it is the last rank.
   */
  int32_t replace;
  int32_t reserved;
} fusecomm_join_options;

typedef struct fusecomm_listener fusecomm_listener;

/* Local, after start-up. Every rank should have one, so that joiners find the job whoever dies. */
fusecomm_status fusecomm_listener_create(const fusecomm_join_options* options,
                                         fusecomm_listener** listener);
void fusecomm_listener_destroy(fusecomm_listener* listener);

/* Local, and never waits. Whether fusecomm_comm_grow() would now admit a process through it. */
int fusecomm_listener_has_joiner(fusecomm_listener* listener);

/* Collective, with no request pending. Call it now and then: it takes a few calls to greet and
 * admit a joiner. Until then `*grown` is NULL, for one small all-reduce. Otherwise the
 * joiner is one of its ranks; or it has failed meanwhile, and is missing. `listener` may be NULL.
 */
fusecomm_status fusecomm_comm_grow(fusecomm_comm* comm, fusecomm_listener* listener,
                                   double wait_seconds, fusecomm_comm** grown);

/* For the new process. Waits until a rank admits it, or for the timeout of `options`, whose rank,
 * world_size, rendezvous and store must be zero. FUSECOMM_PEER_LOST means that no rank has listened
 * for 5 s, and FUSECOMM_MISMATCH that it was refused. */
fusecomm_status fusecomm_comm_join(const fusecomm_join_options* job,
                                   const fusecomm_comm_options* options, fusecomm_comm** comm);

/* In a spare of `fusecomm run`, it waits until a rank is lost, and then sets FUSECOMM_RANK,
 * FUSECOMM_LOCAL_RANK and FUSECOMM_JOIN with setenv(). Any other process returns at once.
 * fusecomm_comm_join() begins with it. */
fusecomm_status fusecomm_await_rank(void);

/* Tells `fusecomm run` that the job has failed for good, so that it replaces no more ranks. */
fusecomm_status fusecomm_give_up(void);

#ifdef __cplusplus
}
#endif

#endif
