// Encodes the values that ranks send each other during set-up. All supported machines are
// little-endian, so numbers travel as they lie in memory.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "comm/os/status.h"

namespace fusecomm {

static_assert(std::endian::native == std::endian::little);

class WireWriter {
 public:
  WireWriter& Number(uint64_t number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
    return *this;
  }
  WireWriter& Text(std::string_view text) {
    Number(text.size()).bytes_.append(text);
    return *this;
  }
  WireWriter& Status(const absl::Status& status) {
    return Number(static_cast<uint64_t>(status.code())).Text(status.message());
  }
  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Reading past the end gives empty values, and makes ok() false.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  uint64_t Number() {
    uint64_t number = 0;
    Take(sizeof(number)).copy(reinterpret_cast<char*>(&number), sizeof(number));
    return number;
  }
  std::string_view Text() { return Take(Number()); }
  absl::Status Status() {
    const auto code = static_cast<absl::StatusCode>(Number() & 0xff);
    const std::string_view message = Text();
    return ok_ ? absl::Status(code, message) : Mismatch("another rank sent a malformed message");
  }
  bool ok() const { return ok_; }
  bool done() const { return rest_.empty() || !ok_; }

 private:
  std::string_view Take(size_t bytes) {
    ok_ = ok_ && bytes <= rest_.size();
    if (!ok_) return {};
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace fusecomm
