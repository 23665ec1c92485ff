// The values that mpi.h has in each of the three ABIs, so that building needs no MPI.
// tests/integrations/mpi/abi.cc compares every one with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

// Each row of these three lists has a name in mpi.h, its value in MPICH's ABI and in the standard
// ABI, and the symbol whose address it is in Open MPI.

// clang-format off
#define FUSECOMM_MPI_OBJECTS(X)                                                \
  X(MPI_COMM_NULL,           0x04000000, 0x100, ompi_mpi_comm_null,     comm_null)     \
  X(MPI_COMM_WORLD,          0x44000000, 0x101, ompi_mpi_comm_world,    world)         \
  X(MPI_COMM_SELF,           0x44000001, 0x102, ompi_mpi_comm_self,     self)          \
  X(MPI_DATATYPE_NULL,       0x0c000000, 0x200, ompi_mpi_datatype_null, datatype_null) \
  X(MPI_INT64_T,             0x4c00083a, 0x258, ompi_mpi_int64_t,       int64)         \
  X(MPI_BYTE,                0x4c00010d, 0x247, ompi_mpi_byte,          byte)          \
  X(MPI_MAX,                 0x58000001, 0x023, ompi_mpi_op_max,        max)

#define FUSECOMM_MPI_OPS(X)                                         \
  X(MPI_SUM,                 0x58000003, 0x021, ompi_mpi_op_sum,    kSum)    \
  X(MPI_PROD,                0x58000004, 0x024, ompi_mpi_op_prod,   kProd)   \
  X(MPI_MIN,                 0x58000002, 0x022, ompi_mpi_op_min,    kMin)    \
  X(MPI_MAX,                 0x58000001, 0x023, ompi_mpi_op_max,    kMax)    \
  X(MPI_BAND,                0x58000006, 0x028, ompi_mpi_op_band,   kBand)   \
  X(MPI_BOR,                 0x58000008, 0x029, ompi_mpi_op_bor,    kBor)    \
  X(MPI_BXOR,                0x5800000a, 0x02a, ompi_mpi_op_bxor,   kBxor)   \
  X(MPI_LAND,                0x58000005, 0x030, ompi_mpi_op_land,   kLand)   \
  X(MPI_LOR,                 0x58000007, 0x031, ompi_mpi_op_lor,    kLor)    \
  X(MPI_LXOR,                0x58000009, 0x032, ompi_mpi_op_lxor,   kLxor)   \
  X(MPI_MINLOC,              0x5800000b, 0x038, ompi_mpi_op_minloc, kMinloc) \
  X(MPI_MAXLOC,              0x5800000c, 0x039, ompi_mpi_op_maxloc, kMaxloc)

#define FUSECOMM_MPI_DATATYPES(X)                                                    \
  X(MPI_SIGNED_CHAR,         0x4c000118, 0x244, ompi_mpi_signed_char,        kSigned)   \
  X(MPI_SHORT,               0x4c000203, 0x208, ompi_mpi_short,              kSigned)   \
  X(MPI_INT,                 0x4c000405, 0x209, ompi_mpi_int,                kSigned)   \
  X(MPI_LONG,                0x4c000807, 0x20a, ompi_mpi_long,               kSigned)   \
  X(MPI_LONG_LONG,           0x4c000809, 0x20b, ompi_mpi_long_long_int,      kSigned)   \
  X(MPI_INT8_T,              0x4c000137, 0x240, ompi_mpi_int8_t,             kSigned)   \
  X(MPI_INT16_T,             0x4c000238, 0x248, ompi_mpi_int16_t,            kSigned)   \
  X(MPI_INT32_T,             0x4c000439, 0x250, ompi_mpi_int32_t,            kSigned)   \
  X(MPI_INT64_T,             0x4c00083a, 0x258, ompi_mpi_int64_t,            kSigned)   \
  X(MPI_AINT,                0x4c000843, 0x201, ompi_mpi_aint,               kSigned)   \
  X(MPI_OFFSET,              0x4c000844, 0x203, ompi_mpi_offset,             kSigned)   \
  X(MPI_COUNT,               0x4c000845, 0x202, ompi_mpi_count,              kSigned)   \
  X(MPI_INTEGER,             0x4c00041b, 0x219, ompi_mpi_integer,            kSigned)   \
  X(MPI_INTEGER1,            0x4c00012d, 0x2c1, ompi_mpi_integer1,           kSigned)   \
  X(MPI_INTEGER2,            0x4c00022f, 0x2c9, ompi_mpi_integer2,           kSigned)   \
  X(MPI_INTEGER4,            0x4c000430, 0x2d1, ompi_mpi_integer4,           kSigned)   \
  X(MPI_INTEGER8,            0x4c000831, 0x2d9, ompi_mpi_integer8,           kSigned)   \
  X(MPI_UNSIGNED_CHAR,       0x4c000102, 0x245, ompi_mpi_unsigned_char,      kUnsigned) \
  X(MPI_UNSIGNED_SHORT,      0x4c000204, 0x20c, ompi_mpi_unsigned_short,     kUnsigned) \
  X(MPI_UNSIGNED,            0x4c000406, 0x20d, ompi_mpi_unsigned,           kUnsigned) \
  X(MPI_UNSIGNED_LONG,       0x4c000808, 0x20e, ompi_mpi_unsigned_long,      kUnsigned) \
  X(MPI_UNSIGNED_LONG_LONG,  0x4c000819, 0x20f, ompi_mpi_unsigned_long_long, kUnsigned) \
  X(MPI_UINT8_T,             0x4c00013b, 0x241, ompi_mpi_uint8_t,            kUnsigned) \
  X(MPI_UINT16_T,            0x4c00023c, 0x249, ompi_mpi_uint16_t,           kUnsigned) \
  X(MPI_UINT32_T,            0x4c00043d, 0x251, ompi_mpi_uint32_t,           kUnsigned) \
  X(MPI_UINT64_T,            0x4c00083e, 0x259, ompi_mpi_uint64_t,           kUnsigned) \
  X(MPI_FLOAT,               0x4c00040a, 0x210, ompi_mpi_float,              kFloat)    \
  X(MPI_DOUBLE,              0x4c00080b, 0x214, ompi_mpi_double,             kFloat)    \
  X(MPI_REAL,                0x4c00041c, 0x21a, ompi_mpi_real,               kFloat)    \
  X(MPI_DOUBLE_PRECISION,    0x4c00081f, 0x21c, ompi_mpi_dblprec,            kFloat)    \
  X(MPI_REAL4,               0x4c000427, 0x2d2, ompi_mpi_real4,              kFloat)    \
  X(MPI_REAL8,               0x4c000829, 0x2da, ompi_mpi_real8,              kFloat)    \
  X(MPI_C_FLOAT_COMPLEX,     0x4c000840, 0x212, ompi_mpi_c_float_complex,    kComplex)  \
  X(MPI_C_DOUBLE_COMPLEX,    0x4c001041, 0x216, ompi_mpi_c_double_complex,   kComplex)  \
  X(MPI_CXX_FLOAT_COMPLEX,   0x4c000834, 0x213, ompi_mpi_cxx_cplex,          kComplex)  \
  X(MPI_CXX_DOUBLE_COMPLEX,  0x4c001035, 0x217, ompi_mpi_cxx_dblcplex,       kComplex)  \
  X(MPI_COMPLEX,             0x4c00081e, 0x21b, ompi_mpi_cplex,              kComplex)  \
  X(MPI_DOUBLE_COMPLEX,      0x4c001022, 0x21d, ompi_mpi_dblcplex,           kComplex)  \
  X(MPI_COMPLEX8,            0x4c000828, 0x2db, ompi_mpi_complex8,           kComplex)  \
  X(MPI_COMPLEX16,           0x4c00102a, 0x2e3, ompi_mpi_complex16,          kComplex)  \
  X(MPI_C_BOOL,              0x4c00013f, 0x238, ompi_mpi_c_bool,             kBool)     \
  X(MPI_CXX_BOOL,            0x4c000133, 0x239, ompi_mpi_cxx_bool,           kBool)     \
  X(MPI_BYTE,                0x4c00010d, 0x247, ompi_mpi_byte,               kByte)     \
  X(MPI_CHAR,                0x4c000101, 0x243, ompi_mpi_char,               kOther)    \
  X(MPI_CHARACTER,           0x4c00011a, 0x21e, ompi_mpi_character,          kOther)    \
  X(MPI_LOGICAL,             0x4c00041d, 0x218, ompi_mpi_logical,            kOther)    \
  X(MPI_PACKED,              0x4c00010f, 0x207, ompi_mpi_packed,             kOther)
// clang-format on

namespace fusecomm::mpi {

// MPICH's is also that of Intel MPI, MVAPICH and Cray's MPI. The standard one is MPI 5's.
enum class AbiName { kMpich, kStandard, kOpenMpi };

struct Abi {
  AbiName name;
  size_t handle_bytes;
  size_t status_bytes;
  size_t offset_of_error;  // In a status.
  intptr_t status_ignore;  // MPI_STATUSES_IGNORE too.
  intptr_t in_place;
  int err_in_status;
  int combiner_dup;
  int combiner_contiguous;
};

inline constexpr Abi kMpichAbi{AbiName::kMpich, 4, 20, 16, 1, -1, 17, 2, 3};
inline constexpr Abi kStandardAbi{AbiName::kStandard, 8, 32, 8, 0, 1, 19, 102, 103};
inline constexpr Abi kOpenMpiAbi{AbiName::kOpenMpi, 8, 24, 8, 0, 1, 18, 1, 2};

}  // namespace fusecomm::mpi
