#include "integrations/jax/xla.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <span>
#include <stdexcept>
#include <system_error>

namespace fusecomm::jax {
namespace {

// Stand-ins for XLA's types, which the calling convention treats as it does the real ones.
using Reference = const void*;  // Also for a class with a destructor that is passed by value.
struct DeviceAddress {
  uint64_t words[3];
};
struct Span {
  const void* data;
  size_t size;
};
struct OptionalRank {
  uint64_t words[2];
};
// A Future or a StatusOr. XLA builds it in the memory of the wrapper's caller.
struct Result {
  Result(const Result&) = delete;
  ~Result();
};

// From xla_data.proto.
enum PrimitiveType : int {
  kPred = 1,
  kS8 = 2,
  kS16 = 3,
  kS32 = 4,
  kS64 = 5,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kU64 = 9,
  kF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 15,
  kBF16 = 16,
  kC128 = 18,
};

// The types that are not listed have 8 bits or fewer. XLA moves them as bytes, and never reduces
// them.
fusecomm_dtype DTypeOf(PrimitiveType type) {
  switch (type) {
    case kPred:
      return FUSECOMM_BOOL;
    case kS8:
      return FUSECOMM_INT8;
    case kS16:
      return FUSECOMM_INT16;
    case kS32:
      return FUSECOMM_INT32;
    case kS64:
      return FUSECOMM_INT64;
    case kU16:
      return FUSECOMM_UINT16;
    case kU32:
      return FUSECOMM_UINT32;
    case kU64:
      return FUSECOMM_UINT64;
    case kF16:
      return FUSECOMM_FLOAT16;
    case kBF16:
      return FUSECOMM_BFLOAT16;
    case kF32:
      return FUSECOMM_FLOAT32;
    case kF64:
      return FUSECOMM_FLOAT64;
    case kC64:
      return FUSECOMM_COMPLEX64;
    case kC128:
      return FUSECOMM_COMPLEX128;
    default:
      return FUSECOMM_UINT8;
  }
}

thread_local std::vector<int64_t> devices_of_new_group;
thread_local Operand current_operand;

// XLA's own functions.
Span (*devices_of_clique)(Reference);
bool has_32_bit_device_ids;
template <auto kWrapper>
decltype(kWrapper) original;

Result CreateCommunicators(Reference self, Reference clique, Reference ids, Span ranks,
                           Reference config) {
  const Span devices = devices_of_clique(clique);
  const auto note = [&](const auto* first) {
    devices_of_new_group.assign(first, first + devices.size);
  };
  if (has_32_bit_device_ids) {
    note(static_cast<const int32_t*>(devices.data));
  } else {
    note(static_cast<const int64_t*>(devices.data));
  }
  return original<CreateCommunicators>(self, clique, ids, ranks, config);
}

// In these three, XLA needs the type only to choose an MPI type, and every type may pass for bytes.

Result AllReduce(Reference self, DeviceAddress in, DeviceAddress out, PrimitiveType type,
                 size_t count, int reduction, Reference executor) {
  current_operand = {DTypeOf(type), count};
  return original<AllReduce>(self, in, out, kU8, count, reduction, executor);
}

Result ReduceScatter(Reference self, DeviceAddress in, DeviceAddress out, PrimitiveType type,
                     size_t count, int reduction, Reference executor) {
  current_operand = {DTypeOf(type), count};
  return original<ReduceScatter>(self, in, out, kU8, count, reduction, executor);
}

Result AllGather(Reference self, DeviceAddress in, DeviceAddress out, PrimitiveType type,
                 size_t count, Reference executor) {
  current_operand = {DTypeOf(type), count};
  return original<AllGather>(self, in, out, kU8, count, executor);
}

Result AllToAll(Reference self, Reference in, Reference out, PrimitiveType type, size_t count,
                Reference executor) {
  current_operand = {DTypeOf(type), count};
  return original<AllToAll>(self, in, out, type, count, executor);
}

Result CollectivePermute(Reference self, DeviceAddress in, DeviceAddress out, PrimitiveType type,
                         size_t count, OptionalRank source, Span targets, Reference executor) {
  current_operand = {DTypeOf(type), count};
  return original<CollectivePermute>(self, in, out, type, count, source, targets, executor);
}

template <auto kWrapper>
void Wrap(const Symbols& jaxlib, const std::string& owner, const std::string& signature) {
  const std::string name = owner + "::" + signature;
  void* const method = jaxlib.Find(name).address;
  const Symbol table = jaxlib.Find("vtable for " + owner);
  const std::span slots(static_cast<void**>(table.address), table.bytes / sizeof(void*));
  const auto slot = std::ranges::find(slots, method);
  if (slot == slots.end()) throw std::runtime_error("its vtable does not hold " + name);

  // The page stays writable, since it may be shared with data that has to be.
  const uintptr_t page_bytes = getpagesize();
  void* const page = std::bit_cast<void*>(std::bit_cast<uintptr_t>(&*slot) & -page_bytes);
  if (mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0)
    throw std::system_error(errno, std::generic_category(), "mprotect on its vtable");
  original<kWrapper> = reinterpret_cast<decltype(kWrapper)>(method);
  *slot = reinterpret_cast<void*>(kWrapper);
}

}  // namespace

Symbols SymbolsOfJaxlib(const char* path) {
  return {path,
          {"MPI", "_ZN3xla3cpu14Mpi", "_ZN3xla3cpu15Mpi", "_ZTVN3xla3cpu", "_ZN3xla9CliqueKey",
           "_ZNK3xla9CliqueKey"}};
}

void WrapXlaMethods(const Symbols& jaxlib) {
  const auto span_of = [](const std::string& type) { return "absl::*::Span<" + type + " const>"; };
  const auto clique_of = [&](const std::string& id) {
    return "xla::CliqueKey::CliqueKey(" +
           span_of("tsl::gtl::IntType<xla::GlobalDeviceId_tag_, " + id + ">") + ")";
  };
  has_32_bit_device_ids = jaxlib.Has(clique_of("int"));
  if (!has_32_bit_device_ids) jaxlib.Find(clique_of("long"));
  devices_of_clique = reinterpret_cast<decltype(devices_of_clique)>(
      jaxlib.Find("xla::CliqueKey::devices() const").address);
  Wrap<CreateCommunicators>(
      jaxlib, "xla::cpu::MpiCollectives",
      "CreateCommunicators(xla::CliqueKey const&, std::*optional<xla::CliqueIds> const&, " +
          span_of("xla::Collectives::DeviceRank") + ", xla::Collectives::Config const&)");

  const std::string owner = "xla::cpu::MpiCommunicator";
  const std::string address = "stream_executor::Device@(Memory|Address)Base";
  const std::string addresses = "absl::*::InlinedVector<" + address + ", 4ul, *>, ";
  const std::string elements = "xla::PrimitiveType, unsigned long, ";
  const std::string operands = address + ", " + address + ", " + elements;
  const std::string rank = "tsl::gtl::IntType<xla::RankId_tag_, long>";
  const std::string executor = "xla::Communicator::Executor const&)";
  Wrap<AllReduce>(jaxlib, owner, "AllReduce(" + operands + "xla::ReductionKind, " + executor);
  Wrap<ReduceScatter>(jaxlib, owner,
                      "ReduceScatter(" + operands + "xla::ReductionKind, " + executor);
  Wrap<AllGather>(jaxlib, owner, "AllGather(" + operands + executor);
  Wrap<AllToAll>(jaxlib, owner, "AllToAll(" + addresses + addresses + elements + executor);
  Wrap<CollectivePermute>(jaxlib, owner,
                          "CollectivePermute(" + operands + "std::*optional<" + rank + " >, " +
                              span_of(rank) + ", " + executor);
}

const std::vector<int64_t>& DevicesOfNewGroup() { return devices_of_new_group; }
Operand CurrentOperand() { return current_operand; }

}  // namespace fusecomm::jax
