// Presents a buffer of any datatype as the plain bytes that fusecomm takes.
#pragma once

#include <memory>
#include <vector>

#include "integrations/mpi/call.h"

namespace fusecomm::mpi {

// These copy between a buffer of one part and its packed form.
void Pack(const Buffer& part, std::byte* packed);
void Unpack(const std::byte* packed, const Buffer& part);

// The buffer itself if its datatype is dense, and otherwise room for a packed copy.
class Staged {
 public:
  Staged() = default;
  explicit Staged(const Buffer& buffer);

  // From now on it is room for a copy.
  void Separate();
  bool is_separate() const { return copy_ != nullptr; }
  // These do nothing unless it is separate.
  void CopyIn(const Buffer& buffer);
  void CopyOut(const Buffer& buffer) const;

  // One part of this, which must outlive it.
  Staged Part(int part) const;
  bool Overlaps(const Staged& other) const {
    return data_ < other.data_ + other.reach_ && other.data_ < data_ + reach_;
  }

  // All sizes are in bytes.
  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  size_t part_bytes() const { return part_bytes_; }  // If all are equal.
  const std::vector<size_t>& sizes() const { return sizes_; }
  // Null if the parts lie end to end.
  const size_t* offsets() const { return offsets_.empty() ? nullptr : offsets_.data(); }

 private:
  void Place(const Buffer& buffer, int64_t unit);
  size_t SizeOf(int part) const { return sizes_.empty() ? part_bytes_ : sizes_[part]; }

  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
  size_t reach_ = 0;  // With the gaps.
  size_t part_bytes_ = 0;
  std::vector<size_t> sizes_;
  std::vector<size_t> offsets_;
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace fusecomm::mpi
