/* Communicators: groups of ranks, and the memory that they share.
 *
 * A dead peer, a mismatch, a timeout or an abort fails a communicator on every rank: all its
 * pending and later operations end with the same message, which names the rank at fault, and their
 * outputs are undefined. Other communicators are not affected.
 */
#ifndef FUSECOMM_COMM_H_
#define FUSECOMM_COMM_H_

#include "fusecomm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fusecomm_comm fusecomm_comm;

typedef int32_t fusecomm_backend;
enum {
  FUSECOMM_BACKEND_DEFAULT = 0, /* FUSECOMM_BACKEND, or else auto. */
  FUSECOMM_BACKEND_AUTO = 1,    /* Shared memory inside a host, RDMA or else TCP between hosts. */
  FUSECOMM_BACKEND_SHM = 2,
  FUSECOMM_BACKEND_UCX = 3, /* Inside a host too, with whatever the UCX_* settings allow. */
  FUSECOMM_BACKEND_TCP = 4  /* Our own TCP transport, inside a host too. */
};

/* A host framework's key-value store, used only during fusecomm_comm_create(). The same ranks may
 * use it again for another communicator; other groups need keys of their own, as under a prefix. */
typedef struct fusecomm_store {
  size_t struct_size;
  void* context;
  /* Returns 0 on success. Replaces an earlier value. */
  int (*set)(void* context, const char* key, const void* value, size_t bytes);
  /* Must not wait for the key. Returns the value's length, having copied the value if it fits in
   * `capacity`; or FUSECOMM_STORE_MISSING; or FUSECOMM_STORE_FAILED. */
  int64_t (*get)(void* context, const char* key, void* value, size_t capacity);
} fusecomm_store;
enum { FUSECOMM_STORE_MISSING = -1, FUSECOMM_STORE_FAILED = -2 };

/* A host framework's own all-gather, used only during fusecomm_comm_create(), on the calling
 * thread. Only the host can end a wait inside it. */
typedef struct fusecomm_bootstrap {
  size_t struct_size;
  void* context;
  /* Blocks until `out` has the `bytes` of every rank's `in`, in rank order. Returns 0 on success.
   */
  int (*all_gather)(void* context, const void* in, void* out, size_t bytes);
} fusecomm_bootstrap;

/* Lets ranks find each other, as NCCL's does. It admits whoever has it, so keep it secret. */
typedef struct fusecomm_unique_id {
  char bytes[512];
} fusecomm_unique_id;

/* Local. One process makes an id, and hands all its bytes to the ranks by any means. It need not be
 * a rank, but must live until they have their communicator. An id serves one communicator, and
 * expires after FUSECOMM_TIMEOUT. */
fusecomm_status fusecomm_get_unique_id(fusecomm_unique_id* id);

/* Whether to reduce in the InfiniBand switch, through NCCL. Asking opens the GPU at creation. */
typedef int32_t fusecomm_sharp;
enum {
  FUSECOMM_SHARP_DEFAULT = 0, /* Off; for the data-parallel groups of a grid, FUSECOMM_SHARP. */
  FUSECOMM_SHARP_OFF = 1,
  FUSECOMM_SHARP_AUTO = 2,         /* Ask for it, and do without if need be. */
  FUSECOMM_SHARP_REQUIRE = 3,      /* Fail on every rank unless NCCL uses it at some size. */
  FUSECOMM_SHARP_DATA_PARALLEL = 4 /* The group is data-parallel: as FUSECOMM_SHARP says. */
};

/* For the option `gpu`, whose zero is the default. */
#define FUSECOMM_GPU(ordinal) ((ordinal) + 1)

typedef int32_t fusecomm_log_level;
enum { FUSECOMM_LOG_ERROR = 0, FUSECOMM_LOG_WARNING = 1, FUSECOMM_LOG_INFO = 2 };
/* Called from any thread, perhaps under the library's locks, so it must not call the library. */
typedef void (*fusecomm_log_callback)(fusecomm_log_level level, const char* message, void* context);

/* A callback for programs that cannot run their own code under locks. `context` is a file
 * descriptor, to which it writes the level's digit, the message and a zero byte. */
void fusecomm_log_to_descriptor(fusecomm_log_level level, const char* message, void* context);

typedef struct fusecomm_comm_options {
  size_t struct_size;
  int32_t rank;           /* Counts only with `world_size`. */
  int32_t world_size;     /* 0: both from the launcher's variables; without any, a single rank. */
  const char* rendezvous; /* host:port of rank 0. Default: FUSECOMM_RENDEZVOUS. */
  const fusecomm_store* store; /* Instead of the rendezvous. */
  double timeout_seconds;      /* For start-up and each call. Default: FUSECOMM_TIMEOUT, or 1800. */
  fusecomm_backend backend;
  int32_t no_progress_thread; /* Operations then advance only inside the library's calls. */
  const char* host_name; /* Ranks with different names share no memory. Default: FUSECOMM_HOST. */
  const char* secret; /* What ranks prove to each other. Default: FUSECOMM_SECRET; without that, the
                         rendezvous takes the key in ~/.fusecomm/key. */
  fusecomm_log_callback log; /* Told of start-up, stalls, SHARP fallbacks and failures. */
  void* log_context;
  int32_t gpu; /* FUSECOMM_GPU(n). Default: the local rank's. */
  fusecomm_sharp sharp;
  int32_t reproducible;      /* GPU reductions keep the fixed order too. Excludes SHARP. */
  int32_t compare_gpu_calls; /* They are compared even if FUSECOMM_COMPARE_GPU_CALLS is off. */
  const fusecomm_bootstrap* bootstrap; /* Instead of the rendezvous. */
  const fusecomm_unique_id* unique_id; /* Instead of the rendezvous. */
  int32_t urgent_lane; /* Allows urgent calls, at the cost of a second set of buffers. */
  int32_t reserved;
} fusecomm_comm_options;

/* Collective. */
fusecomm_status fusecomm_comm_create(const fusecomm_comm_options* options, fusecomm_comm** comm);

/* Local; peers lose only the operations that still need this rank. Frees the communicator's memory.
 * It first waits for pending requests, each until its deadline, or until its peer has left or is
 * destroying too and so cannot complete it. The status is their failure, if any. The handle is gone
 * either way. NULL is fine. */
fusecomm_status fusecomm_comm_destroy(fusecomm_comm* comm);

/* The same for a rank that gives up: host requests still pending after `seconds` are aborted. */
fusecomm_status fusecomm_comm_destroy_within(fusecomm_comm* comm, double seconds);

/* Fails the communicator on every rank, with `reason` (or NULL) in the message. From any thread. */
fusecomm_status fusecomm_comm_abort(fusecomm_comm* comm, const char* reason);

/* Local. The communicator's failure, if this rank knows of one. */
fusecomm_status fusecomm_comm_check(fusecomm_comm* comm);

/* After a failure: every survivor calls this, and gets a communicator without the ranks that are
 * gone, in the old order. A rank that is cut off, or has not called it after `wait_seconds` (0: the
 * timeout), is left out, provided that the others are a majority of those not seen to die. It
 * aborts `comm` if that has not failed; destroy it afterwards. `options` are as for a group.
 * recovery.h has more. */
fusecomm_status fusecomm_comm_shrink(fusecomm_comm* comm, double wait_seconds,
                                     const fusecomm_comm_options* options, fusecomm_comm** shrunk);

/* Collective. Starts NCCL on the GPU `ordinal`, or on that of the options if it is negative. The
 * first use of device memory does the same, and then needs all ranks, even if it is a send. */
fusecomm_status fusecomm_comm_open_gpu(fusecomm_comm* comm, int ordinal);

/* -1 for NULL. */
int fusecomm_comm_rank(const fusecomm_comm* comm);
int fusecomm_comm_size(const fusecomm_comm* comm);

typedef struct fusecomm_comm_info {
  size_t struct_size;
  const char* backend; /* "shm", "tcp", "ucx", "shm+tcp" or "shm+ucx". */
  int32_t hosts;
  int32_t host; /* This rank's, counted in the order of the hosts' first ranks. */
  int32_t local_rank;
  int32_t local_size;
  int64_t connections; /* Ranks that this one has a connection with so far. */
  int32_t gpu;         /* Its ordinal, or -1 until it is open. */
  int32_t reserved;
} fusecomm_comm_info;

/* Set `info->struct_size` first, here and for every other struct that the library fills in. */
fusecomm_status fusecomm_comm_get_info(const fusecomm_comm* comm, fusecomm_comm_info* info);

/* A group is a communicator of its own. It has its parent's settings except SHARP and
 * where `options` differ. Their rank, world_size and ways of starting up must be zero. */

/* Collective. Ranks of one colour form a group, ordered by key and then by rank. A negative colour
 * gives NULL. */
fusecomm_status fusecomm_comm_split(fusecomm_comm* parent, int colour, int key,
                                    const fusecomm_comm_options* options, fusecomm_comm** group);

/* Only the listed ranks call this, all with the same list; a rank's position in it is its rank in
 * the group. Different groups may be created from different threads at once. */
fusecomm_status fusecomm_comm_create_group(fusecomm_comm* parent, const int* ranks, size_t count,
                                           const fusecomm_comm_options* options,
                                           fusecomm_comm** group);

typedef struct fusecomm_alloc_options {
  size_t struct_size;
  fusecomm_memory memory;
  int32_t reserved;
} fusecomm_alloc_options;

/* Collective, with the same `bytes` on every rank. Returns zeroed "bucket memory", aligned to at
 * least 256 bytes. When all ranks pass buffers inside one allocation to a collective of this
 * communicator, it works on them in place, which is several times faster. */
fusecomm_status fusecomm_alloc(fusecomm_comm* comm, size_t bytes,
                               const fusecomm_alloc_options* options, void** data);

/* Local. While a request of this communicator uses the memory, that of the host is refused, and
 * that of a GPU is waited for; it outlasts every kernel that has been launched. NULL is fine. */
fusecomm_status fusecomm_free(fusecomm_comm* comm, void* data);

/* Local. Zeroed bucket memory of the host, of any size on each rank. Calls work in place when every
 * rank's buffers are of this kind. It lasts until it is freed, even beyond the communicator. Like
 * all bucket memory it is a shared mapping, also for a forked child. */
fusecomm_status fusecomm_alloc_local(fusecomm_comm* comm, size_t bytes, void** data);

/* Refused while a request of any communicator uses it. NULL is fine. */
fusecomm_status fusecomm_free_local(void* data);

#ifdef __cplusplus
}
#endif

#endif
