#include "comm/security/fingerprint.h"

#include <openssl/evp.h>

#include <memory>

#include "comm/core/numbers.h"
#include "comm/security/openssl.h"

namespace fusecomm {

absl::StatusOr<Fingerprint> FingerprintOf(std::span<const std::byte> data) {
  constexpr std::array<unsigned char, 16> kZeros{};
  StartOpenSsl();
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> context(
      EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  bool ok = context != nullptr && EVP_EncryptInit_ex2(context.get(), EVP_aes_128_gcm(),
                                                      kZeros.data(), kZeros.data(), nullptr) == 1;
  int written = 0;
  while (ok && !data.empty()) {
    const size_t bytes = std::min(data.size(), 1024 * kMiB);  // OpenSSL counts in an int.
    ok = EVP_EncryptUpdate(context.get(), nullptr, &written,
                           reinterpret_cast<const unsigned char*>(data.data()),
                           static_cast<int>(bytes)) == 1;
    data = data.subspan(bytes);
  }
  Fingerprint tag{};
  std::array<unsigned char, 16> nothing{};
  if (ok && EVP_EncryptFinal_ex(context.get(), nothing.data(), &written) == 1 &&
      EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_AEAD_GET_TAG, sizeof(tag), tag.data()) == 1)
    return tag;
  return OpenSslFailure("take a fingerprint");
}

}  // namespace fusecomm
