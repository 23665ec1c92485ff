/** @file
 * Requests: the handles of operations in flight.
 *
 * Every operation that takes a `fusecomm_request** request` blocks if that is NULL, and otherwise
 * starts and returns. Its buffers belong to the library until the request is complete, whether in
 * success or in failure; its other arguments are copied. Any number may be in flight, and any
 * thread may wait for them, in any order. A request outlives its communicator. */
#ifndef FUSECOMM_REQUEST_H_
#define FUSECOMM_REQUEST_H_

#include "fusecomm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The handle of an operation that has been started. */
typedef struct fusecomm_request fusecomm_request;

/** Waits for an operation, and returns its status.
 * @param request Its handle, which is released. */
fusecomm_status fusecomm_wait(fusecomm_request* request);

/** Asks whether an operation is complete, and if so returns its status. This never blocks, but it
 * makes progress, so polling alone completes a request.
 * @param request Its handle, which is not released.
 * @param done Receives 1 if it is complete, and otherwise 0. */
fusecomm_status fusecomm_test(fusecomm_request* request, int* done);

/** Waits for a limited time. Returns the operation's status, or FUSECOMM_PENDING if it is still
 * running, which harms nothing.
 * @param request Its handle, which is not released.
 * @param seconds The longest time to wait. */
fusecomm_status fusecomm_wait_for(fusecomm_request* request, double seconds);

/** Waits for several operations, and returns the first failure in the array.
 * @param requests Their handles, of which some may be NULL. Each is released and set to NULL.
 * @param count The length of the array. */
fusecomm_status fusecomm_wait_all(fusecomm_request** requests, size_t count);

/** Waits for any one of several operations, and returns its status.
 * @param requests Their handles, of which some may be NULL. That one is released and set to NULL.
 * @param count The length of the array.
 * @param index Receives its position, or `count` if all are NULL. */
fusecomm_status fusecomm_wait_any(fusecomm_request** requests, size_t count, size_t* index);

/** Is told that an operation has completed.
 * @param status The operation's status.
 * @param message Its error message, which is empty on success. It lasts for the call.
 * @param context What was given to fusecomm_on_completion(). */
typedef void (*fusecomm_callback)(fusecomm_status status, const char* message, void* context);

/** Calls a function once when an operation completes: at once if it has, and otherwise on whichever
 * thread completes it, before any wait for it returns.
 * @param request The operation's handle, which is not released.
 * @param callback The function. No lock is held, so it may call the library. The progress thread
 *   does nothing else meanwhile, so it must not wait for a GPU.
 * @param context Passed to the function. */
fusecomm_status fusecomm_on_completion(fusecomm_request* request, fusecomm_callback callback,
                                       void* context);

/** Makes later work on a stream wait for an operation on device memory. The host never blocks.
 * @param request The operation's handle, which is not released.
 * @param stream A cudaStream_t. */
fusecomm_status fusecomm_stream_wait(fusecomm_request* request, void* stream);

/** Lets Ctrl-C end the calling thread's waits for peers, in any function, unless the wait has a
 * time limit of its own.
 * @param check Is called every 100 ms of such a wait, with no lock held. If it returns nonzero,
 *   the wait's communicator is aborted, and so is every related one (its parent, or a group) with
 *   pending work. NULL removes the check.
 * @param context Passed to `check`. */
void fusecomm_set_interrupt_check(int (*check)(void* context), void* context);

/** Gets what the calling thread has given fusecomm_set_interrupt_check(), so that it can be put
 * back.
 * @param check,context Receive the two values. Either may be NULL. */
void fusecomm_get_interrupt_check(int (**check)(void* context), void** context);

/** Lets a framework keep its own communication going, as an MPI must, while the calling thread
 * waits in any function.
 * @param hook Is called again and again, with no lock held, once a wait has found nothing to do
 *   for a few microseconds. It returns nonzero to keep the thread polling, or 0 to let it sleep
 *   for up to 1 ms. It may call the library, whose waits then do not call it. NULL removes the
 *   hook.
 * @param context Passed to `hook`. */
void fusecomm_set_wait_hook(int (*hook)(void* context), void* context);

/** Gets what the calling thread has given fusecomm_set_wait_hook(), so that it can be put back.
 * @param hook,context Receive the two values. Either may be NULL. */
void fusecomm_get_wait_hook(int (**hook)(void* context), void** context);

/** Withdraws a request of recvs on host memory, unless one of them has met its message.
 * @param request The handle, which is not released.
 * @param cancelled Receives 1 if it was in time. The request then completes with
 *   FUSECOMM_CANCELLED, its buffers are untouched, and the messages go to later recvs. After 0 it
 *   completes as usual. */
fusecomm_status fusecomm_cancel(fusecomm_request* request, int* cancelled);

/** Gets a file descriptor for epoll, poll and event loops. It becomes readable when the request is
 * complete, and stays so. This needs the progress thread, and a fusion queue counts it as a wait.
 * @param request The handle.
 * @param descriptor Receives the descriptor. Do not read or close it: releasing the request closes
 *   it. */
fusecomm_status fusecomm_request_descriptor(fusecomm_request* request, int* descriptor);

/** Gives up a handle. The operation still completes, and its callbacks still run.
 * @param request The handle, or NULL. */
void fusecomm_request_release(fusecomm_request* request);

#ifdef __cplusplus
}
#endif

#endif
