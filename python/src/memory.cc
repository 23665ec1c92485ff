// Bucket memory, and what Python cannot do to memory by itself.
#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

struct LocalMemory {
  Handle<void, fusecomm_free_local> data;
};

// A second mapping of some bucket memory. It can turn into a private copy where it is, which keeps
// the values behind pointers that cannot be moved, such as those of NumPy arrays.
class SecondMapping {
 public:
  SecondMapping(Address first, size_t size, nb::object owner)
      : lead_(first % kPageBytes),
        bytes_((lead_ + size + kPageBytes - 1) / kPageBytes * kPageBytes),
        hole_(static_cast<std::byte*>(Anonymous(bytes_ + kHugePageBytes, PROT_NONE))),
        // At the same place within a huge page, so that it gets those too.
        pages_(hole_ + (first - lead_ - AddressOf(hole_)) % kHugePageBytes),
        owner_(std::move(owner)) {
    if (MoveHere(PointerOf(first - lead_), 0)) return;
    munmap(hole_, bytes_ + kHugePageBytes);
    throw std::bad_alloc();
  }
  SecondMapping(const SecondMapping&) = delete;
  ~SecondMapping() { munmap(hole_, bytes_ + kHugePageBytes); }

  Address address() const { return AddressOf(pages_) + lead_; }

  void MakePrivate() {
    void* const copy = Anonymous(bytes_, PROT_READ | PROT_WRITE);
    std::memcpy(copy, pages_, bytes_);
    if (!MoveHere(copy, bytes_)) {
      munmap(copy, bytes_);
      throw std::bad_alloc();
    }
    owner_ = nb::none();
  }

 private:
  static inline const size_t kPageBytes = getpagesize();
  static constexpr size_t kHugePageBytes = 2 << 20;

  static void* Anonymous(size_t bytes, int protection) {
    void* const pages = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    return pages;
  }

  // With no `bytes`, a shared mapping also stays where it was.
  bool MoveHere(void* pages, size_t bytes) const {
    return mremap(pages, bytes, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, pages_) != MAP_FAILED;
  }

  const size_t lead_;
  const size_t bytes_;
  std::byte* const hole_;
  std::byte* const pages_;
  nb::object owner_;
};

// As fast as memory is read. Every step is a bijection, so a change of one word always shows.
uint64_t Checksum(Address address, size_t size) {
  const auto mix = [](uint64_t sum, uint64_t word) {
    return std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 29);
  };
  const auto* const bytes = static_cast<const uint8_t*>(PointerOf(address));
  std::array<uint64_t, 8> lanes{};
  size_t at = 0;
  for (; at + sizeof(lanes) <= size; at += sizeof(lanes)) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, bytes + at + lane * sizeof(word), sizeof(word));
      lanes[lane] = mix(lanes[lane], word);
    }
  }
  uint64_t sum = size;
  for (const uint64_t lane : lanes) sum = mix(sum, lane);
  for (; at < size; ++at) sum = mix(sum, bytes[at]);
  return sum;
}

}  // namespace

void BindMemory(nb::module_& module) {
  nb::class_<LocalMemory>(module, "LocalMemory")
      .def(
          "__init__",
          [](LocalMemory* self, const Comm& of, const Integer& size) {
            new (self) LocalMemory{decltype(self->data)(
                Get<void*>(fusecomm_alloc_local, of.get(), size.As<int64_t>("the size")))};
          },
          "comm"_a, "size"_a)
      .def_prop_ro("address", [](const LocalMemory& self) { return AddressOf(self.data.get()); });
  nb::class_<SecondMapping>(module, "SecondMapping")
      .def(nb::init<Address, size_t, nb::object>(), "address"_a, "size"_a, "owner"_a)
      .def_prop_ro("address", &SecondMapping::address)
      .def("make_private", &SecondMapping::MakePrivate);
  module.def("checksum", Checksum, "address"_a, "size"_a, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "exports_writable",
      [](nb::handle exporter) {
        nb::ndarray<> writable;
        return nb::try_cast(exporter, writable, /*convert=*/false);
      },
      "exporter"_a, "Whether DLPack gives its memory without marking it read-only.");
}

}  // namespace fusecomm::python
