#include "comm/bootstrap/hello.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/utils.h>

#include "comm/core/wire.h"
#include "comm/os/machine.h"

namespace fusecomm {
namespace {

constexpr std::string_view kMagic = "fusecomm";

std::string Sign(std::string_view secret, std::string_view challenge, std::string_view claims) {
  const std::string key(secret);  // Never null, which libsodium refuses even for an empty key.
  const std::string message = WireWriter().Text(challenge).Text(claims).bytes();
  std::string signature(crypto_auth_hmacsha256_BYTES, '\0');
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, reinterpret_cast<const unsigned char*>(key.data()),
                              key.size());
  crypto_auth_hmacsha256_update(&state, reinterpret_cast<const unsigned char*>(message.data()),
                                message.size());
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(signature.data()));
  return signature;
}

}  // namespace

std::string NewChallenge() {
  return WireWriter().Number(RandomIdentity()).Number(RandomIdentity()).bytes();
}

std::string Hello::Encode(std::string_view secret, std::string_view challenge) const {
  const std::string claims = WireWriter()
                                 .Number(version)
                                 .Number(rank)
                                 .Number(size)
                                 .Number(job_hash)
                                 .Number(milliseconds_left)
                                 .Number(allocation_hash)
                                 .bytes();
  return WireWriter().Text(kMagic).Text(claims).Text(Sign(secret, challenge, claims)).bytes();
}

std::optional<Hello> Hello::Decode(std::string_view frame, std::string_view secret,
                                   std::string_view challenge) {
  WireReader reader(frame);
  if (reader.Text() != kMagic) return std::nullopt;
  const std::string_view claims = reader.Text();
  const std::string_view signature = reader.Text();
  const std::string expected = Sign(secret, challenge, claims);
  if (signature.size() != expected.size()) return std::nullopt;
  WireReader fields(claims);
  return Hello{fields.Number(),
               fields.Number(),
               fields.Number(),
               fields.Number(),
               fields.Number(),
               fields.Number(),
               sodium_memcmp(signature.data(), expected.data(), expected.size()) == 0};
}

}  // namespace fusecomm
