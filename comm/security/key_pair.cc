#include "comm/security/key_pair.h"

#include <openssl/evp.h>
#include <openssl/hpke.h>

#include "comm/core/wire.h"
#include "comm/security/openssl.h"

namespace fusecomm {
namespace {

constexpr OSSL_HPKE_SUITE kSuite = OSSL_HPKE_SUITE_DEFAULT;

auto NewContext(int role) {
  return std::unique_ptr<OSSL_HPKE_CTX, decltype(&OSSL_HPKE_CTX_free)>(
      OSSL_HPKE_CTX_new(OSSL_HPKE_MODE_BASE, kSuite, role, nullptr, nullptr), OSSL_HPKE_CTX_free);
}

}  // namespace

absl::StatusOr<KeyPair> KeyPair::Generate() {
  StartOpenSsl();
  KeyPair pair;
  size_t length = OSSL_HPKE_get_public_encap_size(kSuite);
  pair.public_key_.resize(length);
  EVP_PKEY* private_key = nullptr;
  if (OSSL_HPKE_keygen(kSuite, WritableBytesOf(pair.public_key_), &length, &private_key, nullptr, 0,
                       nullptr, nullptr) != 1)
    return OpenSslFailure("make a key pair");
  pair.private_key_.reset(private_key, EVP_PKEY_free);
  return pair;
}

absl::StatusOr<std::string> KeyPair::Seal(const Key& key, std::string_view public_key) {
  StartOpenSsl();
  const auto context = NewContext(OSSL_HPKE_ROLE_SENDER);
  size_t capsule_bytes = OSSL_HPKE_get_public_encap_size(kSuite);
  size_t text_bytes = OSSL_HPKE_get_ciphertext_size(kSuite, Key::kBytes);
  std::string capsule(capsule_bytes, '\0');
  std::string text(text_bytes, '\0');
  if (OSSL_HPKE_encap(context.get(), WritableBytesOf(capsule), &capsule_bytes, BytesOf(public_key),
                      public_key.size(), nullptr, 0) != 1 ||
      OSSL_HPKE_seal(context.get(), WritableBytesOf(text), &text_bytes, nullptr, 0,
                     BytesOf(key.bytes()), Key::kBytes) != 1)
    return OpenSslFailure("seal the job's key");
  return WireWriter().Text(capsule).Text(text).bytes();
}

absl::StatusOr<Key> KeyPair::Open(std::string_view sealed) const {
  WireReader reader(sealed);
  const std::string_view capsule = reader.Text();
  const std::string_view text = reader.Text();
  const auto context = NewContext(OSSL_HPKE_ROLE_RECEIVER);
  size_t length = Key::kBytes;
  std::string bytes(length, '\0');
  if (OSSL_HPKE_decap(context.get(), BytesOf(capsule), capsule.size(), private_key_.get(), nullptr,
                      0) != 1 ||
      OSSL_HPKE_open(context.get(), WritableBytesOf(bytes), &length, nullptr, 0, BytesOf(text),
                     text.size()) != 1 ||
      length != Key::kBytes)
    return OpenSslFailure("open the job's key");
  return *Key::FromBytes(bytes);
}

}  // namespace fusecomm
