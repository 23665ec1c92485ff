/** @file
 * Communicators: groups of ranks, and the memory that they share.
 *
 * A dead peer, a mismatch, a timeout or an abort fails a communicator on every rank: all its
 * pending and later operations end with the same message, which names the rank at fault, and their
 * outputs are undefined. Other communicators are not affected. */
#ifndef FUSECOMM_COMM_H_
#define FUSECOMM_COMM_H_

#include "fusecomm/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A communicator: a set of ranks that make collective calls together. */
typedef struct fusecomm_comm fusecomm_comm;

/** How host memory travels between ranks. */
typedef int32_t fusecomm_backend;
enum {
  FUSECOMM_BACKEND_DEFAULT = 0, /**< As the variable FUSECOMM_BACKEND says, or else auto. */
  FUSECOMM_BACKEND_AUTO = 1,    /**< Shared memory inside a host, RDMA or else TCP between hosts. */
  FUSECOMM_BACKEND_SHM = 2,     /**< Shared memory alone, so all ranks must be on one host. */
  FUSECOMM_BACKEND_UCX = 3,     /**< UCX, inside a host too, as the UCX_* variables allow. */
  FUSECOMM_BACKEND_TCP = 4      /**< The library's own TCP transport, inside a host too. */
};

/** A framework's key-value store, used only during fusecomm_comm_create(). The same ranks may
 * use it again for another communicator; other groups need keys of their own, as under a prefix. */
typedef struct fusecomm_store {
  size_t struct_size; /**< The sizeof of this struct. */
  void* context;      /**< Passed to both functions. */
  /** Stores the `bytes` at `value` under `key`, replacing an earlier value. Returns 0 on
   * success. */
  int (*set)(void* context, const char* key, const void* value, size_t bytes);
  /** Returns the length of `key`'s value, and copies it to `value` if it fits in `capacity`.
   * Otherwise returns FUSECOMM_STORE_MISSING or FUSECOMM_STORE_FAILED. It must not wait for the
   * key. */
  int64_t (*get)(void* context, const char* key, void* value, size_t capacity);
} fusecomm_store;
enum {
  FUSECOMM_STORE_MISSING = -1, /**< The store does not have the key yet. */
  FUSECOMM_STORE_FAILED = -2   /**< The store could not be read. */
};

/** A framework's own all-gather, used only during fusecomm_comm_create(), on the calling
 * thread. Only the framework can end a wait inside it. */
typedef struct fusecomm_bootstrap {
  size_t struct_size; /**< The sizeof of this struct. */
  void* context;      /**< Passed to the function. */
  /** Blocks until `out` has the `bytes` of each rank's `in`, in rank order. Returns 0 on
   * success. */
  int (*all_gather)(void* context, const void* in, void* out, size_t bytes);
} fusecomm_bootstrap;

/** Lets ranks find each other, like an ncclUniqueId. It admits whoever has it: keep it secret. */
typedef struct fusecomm_unique_id {
  char bytes[512]; /**< Opaque. Copy all of them. */
} fusecomm_unique_id;

/** Makes a unique id. Local. One process calls this, and hands the id to the ranks by any means. It
 * need not be a rank, but must live until they have their communicator. An id serves one
 * communicator, and expires after the time in the variable FUSECOMM_TIMEOUT.
 * @param id Receives the id. */
fusecomm_status fusecomm_get_unique_id(fusecomm_unique_id* id);

/** Whether to reduce in the InfiniBand switch, through NCCL. Asking opens the GPU at creation. */
typedef int32_t fusecomm_sharp;
enum {
  /** Off. A grid's data-parallel groups do as the variable FUSECOMM_SHARP says. */
  FUSECOMM_SHARP_DEFAULT = 0,
  FUSECOMM_SHARP_OFF = 1,     /**< Do not ask for it. */
  FUSECOMM_SHARP_AUTO = 2,    /**< Ask for it, and do without if need be. */
  FUSECOMM_SHARP_REQUIRE = 3, /**< Fail on every rank unless NCCL uses it at some size. */
  /** The group is data-parallel, so do as the variable FUSECOMM_SHARP says. */
  FUSECOMM_SHARP_DATA_PARALLEL = 4
};

/** Names a GPU for an option or argument `gpu`, whose zero means the default.
 * @param ordinal The GPU's number in CUDA, from 0. */
#define FUSECOMM_GPU(ordinal) ((ordinal) + 1)

/** How serious a log message is. */
typedef int32_t fusecomm_log_level;
enum {
  FUSECOMM_LOG_ERROR = 0,   /**< A failure. */
  FUSECOMM_LOG_WARNING = 1, /**< Something that the job goes on despite, such as a stall. */
  FUSECOMM_LOG_INFO = 2     /**< An ordinary event, such as start-up. */
};

/** Receives log messages. It is called from any thread, perhaps under the library's locks, so it
 * must not call the library.
 * @param level How serious the message is.
 * @param message The text, which lasts for the call.
 * @param context The option `log_context`. */
typedef void (*fusecomm_log_callback)(fusecomm_log_level level, const char* message, void* context);

/** A log callback for programs that cannot run their own code under locks. It writes the level's
 * digit, the message and a zero byte to a file descriptor.
 * @param level,message What to write.
 * @param context The file descriptor, cast to a pointer. */
void fusecomm_log_to_descriptor(fusecomm_log_level level, const char* message, void* context);

/** How to create a communicator. Set at most one of `store`, `bootstrap` and `unique_id`. */
typedef struct fusecomm_comm_options {
  size_t struct_size; /**< The sizeof of this struct. */
  int32_t rank;       /**< This process's number, from 0. It needs `world_size`. */
  /** The number of ranks. With 0, it and `rank` come from the launcher's variables, and without
   * those there is a single rank. */
  int32_t world_size;
  /** The host:port at which rank 0 listens. Default: the variable FUSECOMM_RENDEZVOUS. */
  const char* rendezvous;
  const fusecomm_store* store; /**< A store to meet through, instead of the rendezvous. */
  /** The longest wait in start-up and in each call. Default: the variable FUSECOMM_TIMEOUT, or
   * 1800. */
  double timeout_seconds;
  fusecomm_backend backend; /**< How host memory travels. */
  /** If nonzero, there is no background thread, and operations advance only inside the library's
   * calls. */
  int32_t no_progress_thread;
  /** Ranks with different names share no memory. Default: the variable FUSECOMM_HOST. */
  const char* host_name;
  /** What ranks prove to each other that they know. Default: the variable FUSECOMM_SECRET. Without
   * that, the rendezvous takes the key in ~/.fusecomm/key. */
  const char* secret;
  fusecomm_log_callback log; /**< Is told of start-up, stalls, SHARP fallbacks and failures. */
  void* log_context;         /**< Passed to `log`. */
  int32_t gpu;               /**< The GPU, as FUSECOMM_GPU(n). Default: the local rank's. */
  fusecomm_sharp sharp;      /**< Whether to reduce in the switch. */
  /** If nonzero, reductions on a GPU keep the fixed order too. This excludes SHARP. */
  int32_t reproducible;
  /** If nonzero, ranks compare their GPU calls even if FUSECOMM_COMPARE_GPU_CALLS is off. */
  int32_t compare_gpu_calls;
  /** An all-gather to meet through, instead of the rendezvous. */
  const fusecomm_bootstrap* bootstrap;
  const fusecomm_unique_id* unique_id; /**< An id to meet through, instead of the rendezvous. */
  /** If nonzero, urgent calls are allowed, at the cost of a second set of buffers. */
  int32_t urgent_lane;
  int32_t reserved; /**< Leave it 0. */
} fusecomm_comm_options;

/** Meets the other ranks, and creates a communicator with them. Collective.
 * @param options The settings, or NULL to take everything from the environment.
 * @param comm Receives the communicator. */
fusecomm_status fusecomm_comm_create(const fusecomm_comm_options* options, fusecomm_comm** comm);

/** Destroys a communicator and frees its memory. Local: peers lose only the operations that still
 * need this rank. It first waits for each pending request, until its deadline or until its peer
 * has left or is destroying too. It returns their failure, if any, and the handle is gone either
 * way.
 * @param comm The communicator, or NULL. */
fusecomm_status fusecomm_comm_destroy(fusecomm_comm* comm);

/** Like fusecomm_comm_destroy(), for a rank that gives up.
 * @param comm The communicator, or NULL.
 * @param seconds Requests on host memory that are still pending after this time are aborted. */
fusecomm_status fusecomm_comm_destroy_within(fusecomm_comm* comm, double seconds);

/** Fails a communicator on every rank. Any thread may call this.
 * @param comm The communicator.
 * @param reason Text for the error message, or NULL. */
fusecomm_status fusecomm_comm_abort(fusecomm_comm* comm, const char* reason);

/** Returns the communicator's failure, if this rank knows of one. Local.
 * @param comm The communicator. */
fusecomm_status fusecomm_comm_check(fusecomm_comm* comm);

/** Makes a communicator of the ranks that are left after a failure, in their old order. Every
 * survivor calls this. A rank that is cut off or late is left out too, provided that the others
 * are a majority of those not seen to die. recovery.h has more.
 * @param comm The old communicator. It is aborted if it has not failed. Destroy it afterwards.
 * @param wait_seconds How long to wait for a rank to make this call. 0 is the timeout of `comm`.
 * @param options As for fusecomm_comm_split().
 * @param shrunk Receives the new communicator. */
fusecomm_status fusecomm_comm_shrink(fusecomm_comm* comm, double wait_seconds,
                                     const fusecomm_comm_options* options, fusecomm_comm** shrunk);

/** Starts NCCL on a GPU. Collective. The first use of device memory does the same, and then needs
 * all ranks, even if it is a send.
 * @param comm The communicator.
 * @param ordinal The GPU's number in CUDA. If it is negative, the option `gpu` decides. */
fusecomm_status fusecomm_comm_open_gpu(fusecomm_comm* comm, int ordinal);

/** Returns this rank's number, from 0.
 * @param comm The communicator. NULL gives -1. */
int fusecomm_comm_rank(const fusecomm_comm* comm);

/** Returns the number of ranks.
 * @param comm The communicator. NULL gives -1. */
int fusecomm_comm_size(const fusecomm_comm* comm);

/** Where a rank is, and how it reaches the others. */
typedef struct fusecomm_comm_info {
  size_t struct_size;  /**< The sizeof of this struct. */
  const char* backend; /**< "shm", "tcp", "ucx", "shm+tcp" or "shm+ucx". */
  int32_t hosts;       /**< The number of hosts. */
  int32_t host;        /**< This rank's host, counted in the order of the hosts' first ranks. */
  int32_t local_rank;  /**< This rank's number among those of its host. */
  int32_t local_size;  /**< The number of ranks on its host. */
  int64_t connections; /**< How many ranks it has a connection with so far. */
  int32_t gpu;         /**< Its GPU's ordinal, or -1 until that is open. */
  int32_t reserved;    /**< Leave it 0. */
} fusecomm_comm_info;

/** Describes a communicator. Local.
 * @param comm The communicator.
 * @param info Receives the description. Set its `struct_size` first. */
fusecomm_status fusecomm_comm_get_info(const fusecomm_comm* comm, fusecomm_comm_info* info);

/** Divides a communicator into groups, each a communicator of its own. Collective.
 * @param parent The communicator to divide.
 * @param colour Ranks that give the same colour form a group. A negative colour joins none.
 * @param key A group's ranks are ordered by this, and then by their rank in `parent`.
 * @param options Settings that differ from the parent's, or NULL. SHARP is never inherited. The
 *   rank, the world size and the ways of starting up must be zero.
 * @param group Receives this rank's group, or NULL for a negative colour. */
fusecomm_status fusecomm_comm_split(fusecomm_comm* parent, int colour, int key,
                                    const fusecomm_comm_options* options, fusecomm_comm** group);

/** Creates a group of the listed ranks. Only they call this. Different groups may be created from
 * different threads at once.
 * @param parent The communicator that the ranks belong to.
 * @param ranks The same list on each of them. A rank's position in it is its rank in the group.
 * @param count The length of the list.
 * @param options As for fusecomm_comm_split().
 * @param group Receives the group. */
fusecomm_status fusecomm_comm_create_group(fusecomm_comm* parent, const int* ranks, size_t count,
                                           const fusecomm_comm_options* options,
                                           fusecomm_comm** group);

/** Options of fusecomm_alloc(). */
typedef struct fusecomm_alloc_options {
  size_t struct_size;     /**< The sizeof of this struct. */
  fusecomm_memory memory; /**< Where to allocate. Default: on the host. */
  int32_t reserved;       /**< Leave it 0. */
} fusecomm_alloc_options;

/** Allocates zeroed "bucket memory", aligned to at least 256 bytes. Collective. When all ranks pass
 * buffers inside one such allocation to a collective, it works on them where they lie, which is
 * several times faster.
 * @param comm The communicator whose collectives will use the memory.
 * @param bytes The size, which must be the same on every rank.
 * @param options The options, or NULL.
 * @param data Receives the address. */
fusecomm_status fusecomm_alloc(fusecomm_comm* comm, size_t bytes,
                               const fusecomm_alloc_options* options, void** data);

/** Frees memory from fusecomm_alloc(). Local. While a request of the communicator uses it, host
 * memory is refused, and device memory is waited for. Device memory outlasts every kernel that has
 * been launched.
 * @param comm The communicator that allocated it.
 * @param data The address, or NULL. */
fusecomm_status fusecomm_free(fusecomm_comm* comm, void* data);

/** Allocates zeroed bucket memory on the host, without the other ranks. Local. Calls work in place
 * when every rank's buffers are of this kind. The memory lasts until it is freed, even beyond the
 * communicator. Like all bucket memory it is a shared mapping, also for a forked child.
 * @param comm The communicator whose collectives will use the memory.
 * @param bytes The size, which may differ between ranks.
 * @param data Receives the address. */
fusecomm_status fusecomm_alloc_local(fusecomm_comm* comm, size_t bytes, void** data);

/** Frees memory from fusecomm_alloc_local(). This is refused while any request uses it.
 * @param data The address, or NULL. */
fusecomm_status fusecomm_free_local(void* data);

#ifdef __cplusplus
}
#endif

#endif
