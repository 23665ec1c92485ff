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
 * the old one afterwards. */
fusecomm_status fusecomm_sync_move(fusecomm_sync* sync, fusecomm_comm* comm, fusecomm_sync** moved);

typedef struct fusecomm_join_options {
  size_t struct_size;
  /* host:port of any of the job's hosts, with commas between. Ranks listen on the first one's port.
   * Default: FUSECOMM_JOIN, or else the launcher's rendezvous. */
  const char* addresses;
  const char* secret; /* Needed. Default: FUSECOMM_SECRET. */
  const char* plan;   /* Any text. A joiner with another is refused. */
} fusecomm_join_options;

typedef struct fusecomm_listener fusecomm_listener;

/* Local, after start-up. Every rank should have one, so that joiners find the job whoever dies. */
fusecomm_status fusecomm_listener_create(const fusecomm_join_options* options,
                                         fusecomm_listener** listener);
void fusecomm_listener_destroy(fusecomm_listener* listener);

/* Collective, with no request pending. Call it now and then: it takes a few calls to greet and
 * admit a joiner. Until then `*grown` is NULL, for one small all-reduce. Otherwise the
 * joiner is its last rank; or it has failed meanwhile, and is missing. `listener` may be NULL. */
fusecomm_status fusecomm_comm_grow(fusecomm_comm* comm, fusecomm_listener* listener,
                                   double wait_seconds, fusecomm_comm** grown);

/* For the new process. Waits until a rank admits it, or for the timeout of `options`, whose rank,
 * world_size, rendezvous and store must be zero. FUSECOMM_PEER_LOST means that no rank has listened
 * for 5 s, and FUSECOMM_MISMATCH that it was refused. */
fusecomm_status fusecomm_comm_join(const fusecomm_join_options* job,
                                   const fusecomm_comm_options* options, fusecomm_comm** comm);

#ifdef __cplusplus
}
#endif

#endif
