#include "integrations/mpi/staging.h"

#include <algorithm>
#include <climits>
#include <cstring>

namespace fusecomm::mpi {
namespace {

// A count and a datatype for any number of bytes.
struct Bytes {
  explicit Bytes(int64_t bytes) {
    if (bytes <= INT_MAX) {
      count = bytes;
      return;
    }
    std::vector<int> lengths;
    std::vector<int64_t> starts;
    for (int64_t start = 0; start < bytes; start += lengths.back()) {
      lengths.push_back(std::min<int64_t>(bytes - start, 1 << 30));
      starts.push_back(start);
    }
    pmpi.Type_create_hindexed(lengths.size(), lengths.data(), starts.data(), pmpi.byte, &type);
    pmpi.Type_commit(&type);
  }
  ~Bytes() {
    if (type != pmpi.byte) pmpi.Type_free(&type);
  }

  int count = 1;
  Handle type = pmpi.byte;
};

// By a message to ourselves, since MPI_Pack ends at 2 GiB, and MPICH's refuses MPI_BOTTOM.
void Convert(const Buffer& part, std::byte* packed, bool packs) {
  constexpr uint32_t kTags = 32767;  // The least that an MPI has.
  static std::atomic<uint32_t> messages = 0;
  const int64_t unit = BytesOf(part.type);
  if (part.count * unit == 0) return;
  const Layout layout = LayoutOf(part.type);
  if (layout.is_dense) {
    std::memmove(packs ? packed : part.base, packs ? part.base : packed, part.count * unit);
    return;
  }
  const int me = pmpi.world_rank;
  for (int64_t done = 0; done < part.count; done += INT_MAX) {
    const int count = std::min<int64_t>(part.count - done, INT_MAX);
    const int tag = 1 + messages++ % kTags;
    const Bytes bytes(count * unit);
    std::byte* const typed = static_cast<std::byte*>(part.base) + done * layout.extent;
    std::byte* const plain = packed + done * unit;
    if (packs) {
      pmpi.Sendrecv(typed, count, part.type, me, tag, plain, bytes.count, bytes.type, me, tag,
                    pmpi.own_world, pmpi.status_ignore());
    } else {
      pmpi.Sendrecv(plain, bytes.count, bytes.type, me, tag, typed, count, part.type, me, tag,
                    pmpi.own_world, pmpi.status_ignore());
    }
  }
}

}  // namespace

void Pack(const Buffer& part, std::byte* packed) { Convert(part, packed, true); }
void Unpack(const std::byte* packed, const Buffer& part) {
  Convert(part, const_cast<std::byte*>(packed), false);
}

Staged::Staged(const Buffer& buffer) {
  if (buffer.parts == 0) return;
  const int64_t unit = BytesOf(buffer.type);
  data_ = static_cast<std::byte*>(buffer.base);
  part_bytes_ = buffer.count * unit;
  reach_ = bytes_ = part_bytes_ * buffer.parts;
  if (buffer.counts) Place(buffer, unit);
  if (bytes_ > 0 && !LayoutOf(buffer.type).is_dense) Separate();
}

// Displacements may be negative, and those of empty parts mean nothing.
void Staged::Place(const Buffer& buffer, int64_t unit) {
  sizes_.resize(buffer.parts);
  int64_t begin = INT64_MAX;
  int64_t end = INT64_MIN;
  bool is_end_to_end = true;
  for (int part = 0; part < buffer.parts; ++part) {
    const int64_t size = buffer.counts[part] * unit;
    if (size == 0) continue;
    const int64_t start = buffer.displacements ? buffer.displacements[part] * unit : bytes_;
    is_end_to_end &= bytes_ == 0 || start == end;
    begin = std::min(begin, start);
    end = std::max(end, start + size);
    sizes_[part] = size;
    bytes_ += size;
  }
  if (bytes_ == 0) return;
  data_ += begin;
  reach_ = end - begin;
  if (is_end_to_end) return;
  offsets_.resize(buffer.parts);
  for (int part = 0; part < buffer.parts; ++part) {
    if (sizes_[part] > 0) offsets_[part] = buffer.displacements[part] * unit - begin;
  }
}

void Staged::Separate() {
  if (is_separate() || bytes_ == 0) return;
  copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes_);
  data_ = copy_.get();
  reach_ = bytes_;
  offsets_.clear();
}

void Staged::CopyIn(const Buffer& buffer) {
  std::byte* packed = data_;
  for (int part = 0; is_separate() && part < buffer.parts; packed += SizeOf(part++))
    Pack(buffer.Part(part), packed);
}

void Staged::CopyOut(const Buffer& buffer) const {
  const std::byte* packed = data_;
  for (int part = 0; is_separate() && part < buffer.parts; packed += SizeOf(part++))
    Unpack(packed, buffer.Part(part));
}

Staged Staged::Part(int part) const {
  Staged view;
  view.data_ = data_ + (offsets_.empty() ? 0 : offsets_[part]);
  for (int before = 0; offsets_.empty() && before < part; ++before) view.data_ += SizeOf(before);
  view.reach_ = view.bytes_ = view.part_bytes_ = SizeOf(part);
  return view;
}

}  // namespace fusecomm::mpi
