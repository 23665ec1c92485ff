// Hands a key over a channel that others can read, by HPKE (RFC 9180) with X25519.
#pragma once

#include <memory>
#include <string>

#include "comm/security/key.h"

struct evp_pkey_st;

namespace fusecomm {

class KeyPair {
 public:
  static absl::StatusOr<KeyPair> Generate();

  const std::string& public_key() const { return public_key_; }

  // What only the owner of `public_key` can open.
  static absl::StatusOr<std::string> Seal(const Key& key, std::string_view public_key);
  absl::StatusOr<Key> Open(std::string_view sealed) const;

 private:
  std::shared_ptr<evp_pkey_st> private_key_;
  std::string public_key_;
};

}  // namespace fusecomm
