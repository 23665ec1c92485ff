// What MPI's datatypes and ops mean to fusecomm.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "fusecomm.h"
#include "integrations/mpi/library.h"

namespace fusecomm::mpi {

enum class Family : uint8_t { kOther, kSigned, kUnsigned, kFloat, kComplex, kBool, kByte };

// A basic type. MPI_LONG and MPI_INT64_T are the same one.
struct Element {
  Family family = Family::kOther;
  uint8_t bytes = 0;

  bool operator==(const Element&) const = default;
};

enum class Op : uint8_t {
  kNone,
  kSum,
  kProd,
  kMin,
  kMax,
  kBand,
  kBor,
  kBxor,
  kLand,
  kLor,
  kLxor,
  kMinloc,
  kMaxloc,
  kUser
};

// A hash table of the predefined datatypes and ops in abi.h. Every call looks something up here.
class PredefinedHandles {
 public:
  struct Entry {
    Handle handle = 0;
    Op op = Op::kUser;
    Family family = Family::kOther;
    // Asked of the MPI at first use, since one that was built without Fortran refuses some.
    std::atomic<uint8_t> bytes = 0;
  };

  void Load();

  // The handle's entry, or else an empty one.
  Entry& operator[](Handle handle) {
    uint8_t place = (handle * 0x9e3779b97f4a7c15) >> 56;
    while (entries_[place].handle != handle && entries_[place].handle != 0) ++place;
    return entries_[place];
  }

 private:
  std::array<Entry, 256> entries_{};
};

inline constinit PredefinedHandles predefined;

inline Op OpOf(Handle op) { return predefined[op].op; }

// The size of the data in one `type`. Negative if that is no datatype.
int64_t AskBytes(Handle type);
inline int64_t BytesOf(Handle type) {
  const uint8_t known = predefined[type].bytes.load(std::memory_order_relaxed);
  return known != 0 ? known : AskBytes(type);
}

struct Layout {
  Element element;  // Of Family::kOther unless the type has one kind of element, and we know it.
  bool is_dense;    // An array of it is its own packed form.
  int64_t extent;
};

Layout Decode(Handle type);
inline Layout LayoutOf(Handle type) {
  const PredefinedHandles::Entry& entry = predefined[type];
  const uint8_t bytes = entry.bytes.load(std::memory_order_relaxed);
  if (bytes == 0) return Decode(type);
  return {entry.family == Family::kOther ? Element() : Element{entry.family, bytes}, true, bytes};
}

struct Reduction {
  fusecomm_dtype dtype;
  fusecomm_op op;

  bool operator==(const Reduction&) const = default;
};

// Nothing if fusecomm lacks the reduction, or if MPI forbids it.
std::optional<Reduction> ReductionOf(Element element, Op op);

// Such as "float32" and "MPI_SUM".
const char* Name(Element element);
const char* Name(Op op);

}  // namespace fusecomm::mpi
