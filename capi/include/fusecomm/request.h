/* Requests: the handles of operations in flight.
 *
 * Every operation that takes a `fusecomm_request** request` blocks if that is NULL, and otherwise
 * starts and returns. Its buffers belong to the library until the request is complete, whether in
 * success or in failure; its other arguments are copied. Any number may be in flight, and any
 * thread may wait for them, in any order. A request outlives its communicator.
 */
#ifndef FUSECOMM_REQUEST_H_
#define FUSECOMM_REQUEST_H_

#include "fusecomm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fusecomm_request fusecomm_request;

/* Waits, releases the request, and returns the operation's status. */
fusecomm_status fusecomm_wait(fusecomm_request* request);

/* Never blocks, but makes progress, so polling alone completes a request. Sets `*done`, and returns
 * the operation's status once that is 1. Does not release the request. */
fusecomm_status fusecomm_test(fusecomm_request* request, int* done);

/* Returns FUSECOMM_PENDING if the operation is still running after `seconds`, which harms nothing,
 * and otherwise its status. Does not release the request. */
fusecomm_status fusecomm_wait_for(fusecomm_request* request, double seconds);

/* Waits for every request that is not NULL, releases it and sets it to NULL. Returns the first
 * failure in the array. */
fusecomm_status fusecomm_wait_all(fusecomm_request** requests, size_t count);

/* Waits for one request that is not NULL, releases it, sets it to NULL and returns its status, with
 * its position in `*index`. If all are NULL, that is `count`. */
fusecomm_status fusecomm_wait_any(fusecomm_request** requests, size_t count, size_t* index);

/* `message` is empty on success, and lasts for the call. */
typedef void (*fusecomm_callback)(fusecomm_status status, const char* message, void* context);

/* Calls `callback` once when the operation completes: at once if it has, and otherwise on whichever
 * thread completes it, before any wait for it returns. No lock is held, so it may call the library;
 * but the progress thread does nothing else meanwhile, so it must not wait for a GPU. Does not
 * release the request. */
fusecomm_status fusecomm_on_completion(fusecomm_request* request, fusecomm_callback callback,
                                       void* context);

/* For an operation on device memory: makes later work on `stream`, a cudaStream_t, wait for it.
 * Never blocks the host. Does not release the request. */
fusecomm_status fusecomm_stream_wait(fusecomm_request* request, void* stream);

/* For Ctrl-C. While the calling thread waits for peers without a limit of its own, in any function,
 * it calls `check` every 100 ms, with no lock held. If that returns nonzero, the wait's
 * communicator is aborted, and so is every related one (its parent, or a group) with pending work.
 * NULL ends this. */
void fusecomm_set_interrupt_check(int (*check)(void* context), void* context);
/* What the calling thread has set, so that it can be put back. */
void fusecomm_get_interrupt_check(int (**check)(void* context), void** context);

/* For a host that must keep its own communication going, as an MPI must. Once a wait of the calling
 * thread has found nothing to do for a few microseconds, in any function, it calls `hook` again and
 * again, with no lock held. The hook returns nonzero to keep the thread polling, or 0 to let it
 * sleep for up to 1 ms. It may call the library, whose waits then do not call it. NULL ends this.
 */
void fusecomm_set_wait_hook(int (*hook)(void* context), void* context);
/* What the calling thread has set, so that it can be put back. */
void fusecomm_get_wait_hook(int (**hook)(void* context), void** context);

/* Withdraws a request of recvs on host memory, unless one of them has met its message. If it sets
 * `*cancelled` to 1, the request completes with FUSECOMM_CANCELLED, its buffers are untouched, and
 * the messages go to later recvs. Otherwise it completes as usual. Does not release the request. */
fusecomm_status fusecomm_cancel(fusecomm_request* request, int* cancelled);

/* For epoll, poll and event loops: a descriptor that becomes readable when the request is complete,
 * and stays so. Do not read or close it; it is closed when the request is released. This counts as
 * a wait for the fusion queue, and needs the progress thread. */
fusecomm_status fusecomm_request_descriptor(fusecomm_request* request, int* descriptor);

/* Gives up the handle. The operation still completes, and its callbacks still run. NULL is fine. */
void fusecomm_request_release(fusecomm_request* request);

#ifdef __cplusplus
}
#endif

#endif
