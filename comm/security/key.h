// A secret key of 256 bits.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "comm/os/status.h"

namespace fusecomm {

// Unpredictable, from the kernel.
std::string RandomBytes(size_t count);

class Key {
 public:
  static constexpr size_t kBytes = 32;

  // All zeros, which is no secret.
  Key() = default;
  static Key Random() { return Key(RandomBytes(kBytes)); }
  static std::optional<Key> FromBytes(std::string_view bytes);
  static std::optional<Key> FromHex(std::string_view digits);
  // By scrypt, so that each guess at `password` costs 32 MiB and about a tenth of a second.
  static absl::StatusOr<Key> FromPassword(std::string_view password, std::string_view salt);

  const std::string& bytes() const { return bytes_; }
  std::string Hex() const;

  // HMAC-SHA-256. A key for one `purpose` tells nothing of this one, or of those for others.
  std::string Sign(std::string_view message) const;
  bool Verify(std::string_view message, std::string_view signature) const;
  Key For(std::string_view purpose) const;

 private:
  explicit Key(std::string bytes) : bytes_(std::move(bytes)) {}

  std::string bytes_ = std::string(kBytes, '\0');
};

}  // namespace fusecomm
