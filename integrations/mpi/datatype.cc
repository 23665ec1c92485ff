#include "integrations/mpi/datatype.h"

#include <bit>
#include <vector>

namespace fusecomm::mpi {
namespace {

struct Known {
  const char* name = nullptr;
  fusecomm_dtype dtype = 0;
};

// By family, and by the logarithm of the size.
constexpr std::array<std::array<Known, 5>, 7> kElements{{
    {},
    {{{"int8", FUSECOMM_INT8},
      {"int16", FUSECOMM_INT16},
      {"int32", FUSECOMM_INT32},
      {"int64", FUSECOMM_INT64}}},
    {{{"uint8", FUSECOMM_UINT8},
      {"uint16", FUSECOMM_UINT16},
      {"uint32", FUSECOMM_UINT32},
      {"uint64", FUSECOMM_UINT64}}},
    {{{}, {}, {"float32", FUSECOMM_FLOAT32}, {"float64", FUSECOMM_FLOAT64}}},
    {{{}, {}, {}, {"complex64", FUSECOMM_COMPLEX64}, {"complex128", FUSECOMM_COMPLEX128}}},
    {{{"bool", FUSECOMM_UINT8}}},
    {{{"byte", FUSECOMM_UINT8}}},
}};

Known Find(Element element) {
  const auto& sizes = kElements[static_cast<size_t>(element.family)];
  const size_t logarithm = std::countr_zero(element.bytes);
  return logarithm < sizes.size() ? sizes[logarithm] : Known();
}

// How a datatype was made. Those that were made with 64-bit counts refuse the older functions.
class Envelope {
 public:
  explicit Envelope(Handle type) : type_(type) {
    if (pmpi.Type_get_envelope_c != nullptr) {
      pmpi.Type_get_envelope_c(type, &integers_, &addresses_, &counts_, &types_, &combiner_);
      return;
    }
    std::array<int, 3> numbers{};
    pmpi.Type_get_envelope(type, &numbers[0], &numbers[1], &numbers[2], &combiner_);
    integers_ = numbers[0];
    addresses_ = numbers[1];
    types_ = numbers[2];
  }

  bool is_derived() const { return types_ > 0; }
  bool only_repeats() const {
    return combiner_ == pmpi.abi.combiner_dup || combiner_ == pmpi.abi.combiner_contiguous;
  }

  // The caller frees those that are derived.
  std::vector<Handle> Parts() const {
    std::vector<int> integers(integers_ + 1);
    std::vector<int64_t> addresses(addresses_ + 1);
    std::vector<int64_t> counts(counts_ + 1);
    std::vector<Handle> given(types_);
    if (pmpi.Type_get_contents_c != nullptr) {
      pmpi.Type_get_contents_c(type_, integers_, addresses_, counts_, types_, integers.data(),
                               addresses.data(), counts.data(), given.data());
    } else {
      pmpi.Type_get_contents(type_, integers_, addresses_, types_, integers.data(),
                             addresses.data(), given.data());
    }
    std::vector<Handle> parts(types_);
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = pmpi.HandleAt(given.data(), i);
    return parts;
  }

 private:
  Handle type_;
  int64_t integers_ = 0;
  int64_t addresses_ = 0;
  int64_t counts_ = 0;
  int64_t types_ = 0;
  int combiner_ = 0;
};

}  // namespace

void PredefinedHandles::Load() {
  const auto add = [this](Handle handle) -> Entry& {
    Entry& entry = (*this)[handle];
    entry.handle = handle;
    return entry;
  };
#define FUSECOMM_ADD_OP(name, in_mpich, in_standard, in_open_mpi, value)          \
  if (const Handle handle = pmpi.Predefined(in_mpich, in_standard, #in_open_mpi)) \
    add(handle).op = Op::value;
#define FUSECOMM_ADD_DATATYPE(name, in_mpich, in_standard, in_open_mpi, value)    \
  if (const Handle handle = pmpi.Predefined(in_mpich, in_standard, #in_open_mpi)) \
    add(handle).family = Family::value;
  FUSECOMM_MPI_OPS(FUSECOMM_ADD_OP)
  FUSECOMM_MPI_DATATYPES(FUSECOMM_ADD_DATATYPE)
}

int64_t AskBytes(Handle type) {
  int64_t bytes = -1;
  if (type == 0 || type == pmpi.datatype_null || pmpi.Type_size_x(type, &bytes) != 0) return -1;
  if (PredefinedHandles::Entry& entry = predefined[type]; entry.handle == type)
    entry.bytes.store(bytes, std::memory_order_relaxed);
  return bytes;
}

Layout Decode(Handle type) {
  const int64_t bytes = BytesOf(type);
  if (bytes > 0 && predefined[type].handle == type) return LayoutOf(type);
  int64_t lower_bound = 0;
  Layout layout{};
  pmpi.Type_get_extent_x(type, &lower_bound, &layout.extent);
  const Envelope envelope(type);
  if (!envelope.is_derived()) {
    layout.is_dense = lower_bound == 0 && layout.extent == bytes;
    return layout;
  }
  bool is_first = true;
  for (Handle part : envelope.Parts()) {
    const Layout inner = LayoutOf(part);
    layout.element = is_first || inner.element == layout.element ? inner.element : Element();
    layout.is_dense = inner.is_dense && envelope.only_repeats();
    is_first = false;
    if (Envelope(part).is_derived()) pmpi.Type_free(&part);
  }
  return layout;
}

std::optional<Reduction> ReductionOf(Element element, Op op) {
  using enum Family;
  const Known known = Find(element);
  const Family family = element.family;
  const bool is_integer = family == kSigned || family == kUnsigned;
  const auto when = [&](bool is_allowed, fusecomm_op ours) {
    return is_allowed && known.name != nullptr ? std::optional(Reduction{known.dtype, ours})
                                               : std::nullopt;
  };
  switch (op) {
    case Op::kSum:
      return when(is_integer || family == kFloat || family == kComplex, FUSECOMM_SUM);
    case Op::kProd:
      return when(is_integer || family == kFloat || family == kComplex, FUSECOMM_PROD);
    case Op::kMin:
      return when(is_integer || family == kFloat, FUSECOMM_MIN);
    case Op::kMax:
      return when(is_integer || family == kFloat, FUSECOMM_MAX);
    case Op::kBand:
      return when(is_integer || family == kByte, FUSECOMM_BAND);
    case Op::kBor:
      return when(is_integer || family == kByte, FUSECOMM_BOR);
    case Op::kBxor:
      return when(is_integer || family == kByte, FUSECOMM_BXOR);
    case Op::kLand:
      return when(family == kBool, FUSECOMM_BAND);
    case Op::kLor:
      return when(family == kBool, FUSECOMM_BOR);
    case Op::kLxor:
      return when(family == kBool, FUSECOMM_BXOR);
    default:
      return std::nullopt;
  }
}

const char* Name(Element element) {
  const char* const name = Find(element).name;
  return name != nullptr ? name : "other";
}

const char* Name(Op op) {
  switch (op) {
#define FUSECOMM_NAME(name, in_mpich, in_standard, in_open_mpi, value) \
  case Op::value:                                                      \
    return #name;
    FUSECOMM_MPI_OPS(FUSECOMM_NAME)
    default:
      return "user op";
  }
}

}  // namespace fusecomm::mpi
