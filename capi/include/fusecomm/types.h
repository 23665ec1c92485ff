/** @file
 * Statuses, element types and operators. */
#ifndef FUSECOMM_TYPES_H_
#define FUSECOMM_TYPES_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The release of these headers. */
#define FUSECOMM_VERSION "0.2.0"

/** What a function that can fail returns. fusecomm_last_error() has the message. */
typedef int32_t fusecomm_status;
enum {
  FUSECOMM_OK = 0,               /**< Success. */
  FUSECOMM_INVALID_ARGUMENT = 1, /**< The call was refused, and has had no effect. */
  FUSECOMM_MISMATCH = 2,         /**< Ranks disagree on a call, a plan or a setting. */
  FUSECOMM_PEER_LOST = 3,        /**< A rank that is needed has exited, been killed or left. */
  FUSECOMM_TIMEOUT = 4,          /**< A call was still waiting at its deadline. */
  FUSECOMM_ABORTED = 5,          /**< A rank has aborted the communicator. */
  FUSECOMM_OUT_OF_RESOURCES = 6, /**< Memory, address space or file descriptors ran out. */
  FUSECOMM_UNSUPPORTED = 7,      /**< This machine or back end cannot do it. */
  FUSECOMM_SYSTEM_ERROR = 8,     /**< The operating system, UCX, CUDA or NCCL failed. */
  FUSECOMM_PENDING = 9,          /**< Not an error: see fusecomm_wait_for(). */
  FUSECOMM_STATE_LOST = 10,      /**< A rank's state has died with all its copies. */
  FUSECOMM_CANCELLED = 11        /**< See fusecomm_cancel(). The communicator still works. */
};

/** The type of a buffer's elements. The types from FUSECOMM_BOOL on are reduced only by the
 * collectives themselves, and only in host memory. Of those, the complex types have a sum, an
 * average and a product, the float8 types cannot be reduced, and the rest have every operator but
 * the average. */
typedef int32_t fusecomm_dtype;
enum {
  FUSECOMM_FLOAT32 = 0,      /**< `float`. */
  FUSECOMM_FLOAT64 = 1,      /**< `double`. */
  FUSECOMM_FLOAT16 = 2,      /**< IEEE half precision. */
  FUSECOMM_BFLOAT16 = 3,     /**< The upper 16 bits of a `float`. */
  FUSECOMM_INT8 = 4,         /**< `int8_t`. */
  FUSECOMM_UINT8 = 5,        /**< `uint8_t`. */
  FUSECOMM_INT16 = 6,        /**< `int16_t`. */
  FUSECOMM_INT32 = 7,        /**< `int32_t`. */
  FUSECOMM_INT64 = 8,        /**< `int64_t`. */
  FUSECOMM_BOOL = 9,         /**< A byte that is 0 or 1. Its sum is "or". */
  FUSECOMM_UINT16 = 10,      /**< `uint16_t`. */
  FUSECOMM_UINT32 = 11,      /**< `uint32_t`. */
  FUSECOMM_UINT64 = 12,      /**< `uint64_t`. */
  FUSECOMM_FLOAT8_E4M3 = 13, /**< An 8-bit float with 4 bits of exponent. */
  FUSECOMM_FLOAT8_E5M2 = 14, /**< An 8-bit float with 5 bits of exponent. */
  FUSECOMM_COMPLEX64 = 15,   /**< Two `float`s. */
  FUSECOMM_COMPLEX128 = 16   /**< Two `double`s. */
};

/** How a reduction combines the ranks' elements. A NaN on any rank survives every operator. */
typedef int32_t fusecomm_op;
enum {
  FUSECOMM_SUM = 0,  /**< The sum. Integers wrap around. */
  FUSECOMM_AVG = 1,  /**< The average. That of integers is exact, and rounded toward zero. */
  FUSECOMM_MIN = 2,  /**< The minimum. */
  FUSECOMM_MAX = 3,  /**< The maximum. */
  FUSECOMM_PROD = 4, /**< The product. Integers wrap around. */
  FUSECOMM_BAND = 5, /**< Bitwise "and", for integers. */
  FUSECOMM_BOR = 6,  /**< Bitwise "or", for integers. */
  FUSECOMM_BXOR = 7  /**< Bitwise "exclusive or", for integers. */
};

/** Where a buffer lies. */
typedef int32_t fusecomm_memory;
enum {
  FUSECOMM_HOST = 0,  /**< In the CPU's memory. */
  FUSECOMM_DEVICE = 1 /**< In the memory of a CUDA GPU. */
};

/** Returns the release of the loaded library, which may be later than FUSECOMM_VERSION. */
const char* fusecomm_version(void);

/** Returns the message of this thread's last failure, valid until its next one. It is never
 * NULL. */
const char* fusecomm_last_error(void);

/** Returns the name of a status, such as "timeout". It is never NULL.
 * @param status Any value. */
const char* fusecomm_status_name(fusecomm_status status);

/** Returns the size of one element, or 0 for an unknown type.
 * @param dtype The element's type. */
size_t fusecomm_dtype_bytes(fusecomm_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
