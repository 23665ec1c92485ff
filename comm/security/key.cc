#include "comm/security/key.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <sys/random.h>

#include <new>
#include <system_error>

#include "absl/strings/escaping.h"
#include "comm/security/openssl.h"

namespace fusecomm {

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  if (getentropy(bytes.data(), count) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  return bytes;
}

std::optional<Key> Key::FromBytes(std::string_view bytes) {
  return bytes.size() == kBytes ? std::optional(Key(std::string(bytes))) : std::nullopt;
}

std::optional<Key> Key::FromHex(std::string_view digits) {
  std::string bytes;
  return absl::HexStringToBytes(digits, &bytes) ? FromBytes(bytes) : std::nullopt;
}

absl::StatusOr<Key> Key::FromPassword(std::string_view password, std::string_view salt) {
  constexpr uint64_t kCost = 1 << 15;
  constexpr uint64_t kBlockSize = 8;
  constexpr uint64_t kMostBytes = 64 << 20;
  StartOpenSsl();
  Key key;
  if (EVP_PBE_scrypt(password.data(), password.size(), BytesOf(salt), salt.size(), kCost,
                     kBlockSize, 1, kMostBytes, WritableBytesOf(key.bytes_), kBytes) != 1)
    return OpenSslFailure("make a key of the secret");
  return key;
}

std::string Key::Hex() const { return absl::BytesToHexString(bytes_); }

std::string Key::Sign(std::string_view message) const {
  StartOpenSsl();
  std::string signature(kBytes, '\0');
  if (HMAC(EVP_sha256(), bytes_.data(), kBytes, BytesOf(message), message.size(),
           WritableBytesOf(signature), nullptr) == nullptr)
    throw std::bad_alloc();  // Nothing else makes it fail.
  return signature;
}

bool Key::Verify(std::string_view message, std::string_view signature) const {
  return signature.size() == kBytes &&
         CRYPTO_memcmp(Sign(message).data(), signature.data(), kBytes) == 0;
}

Key Key::For(std::string_view purpose) const { return Key(Sign(absl::StrCat("key/", purpose))); }

}  // namespace fusecomm
