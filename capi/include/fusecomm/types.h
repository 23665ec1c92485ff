/* Statuses, element types and operators. */
#ifndef FUSECOMM_TYPES_H_
#define FUSECOMM_TYPES_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FUSECOMM_VERSION "0.1.0"

typedef int32_t fusecomm_status;
enum {
  FUSECOMM_OK = 0,
  FUSECOMM_INVALID_ARGUMENT = 1,
  FUSECOMM_MISMATCH = 2,  /* Ranks disagree on a call, a plan or a setting. */
  FUSECOMM_PEER_LOST = 3, /* A rank that is needed has exited, been killed or left. */
  FUSECOMM_TIMEOUT = 4,
  FUSECOMM_ABORTED = 5,
  FUSECOMM_OUT_OF_RESOURCES = 6, /* Memory, address space or file descriptors. */
  FUSECOMM_UNSUPPORTED = 7,      /* This machine or back end cannot do it. */
  FUSECOMM_SYSTEM_ERROR = 8,     /* The operating system, UCX, CUDA or NCCL failed. */
  FUSECOMM_PENDING = 9,          /* Not an error: see fusecomm_wait_for(). */
  FUSECOMM_STATE_LOST = 10,      /* A rank's state has died with all its copies. */
  FUSECOMM_CANCELLED = 11        /* See fusecomm_cancel(). The communicator still works. */
};

typedef int32_t fusecomm_dtype;
enum {
  FUSECOMM_FLOAT32 = 0,
  FUSECOMM_FLOAT64 = 1,
  FUSECOMM_FLOAT16 = 2,
  FUSECOMM_BFLOAT16 = 3,
  FUSECOMM_INT8 = 4,
  FUSECOMM_UINT8 = 5,
  FUSECOMM_INT16 = 6,
  FUSECOMM_INT32 = 7,
  FUSECOMM_INT64 = 8,
  /* The rest are reduced only by the collectives themselves, on host memory, and float8 not at all.
     A bool is 0 or 1, and its sum is "or". Complex numbers have a sum, an average and a product;
     the others have all but the average. */
  FUSECOMM_BOOL = 9,
  FUSECOMM_UINT16 = 10,
  FUSECOMM_UINT32 = 11,
  FUSECOMM_UINT64 = 12,
  FUSECOMM_FLOAT8_E4M3 = 13,
  FUSECOMM_FLOAT8_E5M2 = 14,
  FUSECOMM_COMPLEX64 = 15,
  FUSECOMM_COMPLEX128 = 16
};

/* Sums and products of integers wrap around. Their average is exact, and rounded toward zero. A NaN
 * on any rank survives every operator. */
typedef int32_t fusecomm_op;
enum {
  FUSECOMM_SUM = 0,
  FUSECOMM_AVG = 1,
  FUSECOMM_MIN = 2,
  FUSECOMM_MAX = 3,
  FUSECOMM_PROD = 4,
  FUSECOMM_BAND = 5, /* The bitwise operators are for integers. */
  FUSECOMM_BOR = 6,
  FUSECOMM_BXOR = 7
};

typedef int32_t fusecomm_memory;
enum { FUSECOMM_HOST = 0, FUSECOMM_DEVICE = 1 };

/* The release of the loaded library, which may be later than FUSECOMM_VERSION. */
const char* fusecomm_version(void);

/* The message of this thread's last failure, valid until its next one. Never NULL. */
const char* fusecomm_last_error(void);

/* Such as "timeout". Never NULL. */
const char* fusecomm_status_name(fusecomm_status status);

/* The size of one element, or 0 for an unknown type. */
size_t fusecomm_dtype_bytes(fusecomm_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
