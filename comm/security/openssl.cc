#include "comm/security/openssl.h"

#include <openssl/crypto.h>
#include <openssl/err.h>

namespace fusecomm {

// The machine's openssl.cnf is for another copy of OpenSSL, and our threads may outlast exit().
void StartOpenSsl() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
}

std::string OpenSslVersion() { return OpenSSL_version(OPENSSL_VERSION_STRING); }

std::string TakeOpenSslReason() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "it gives no reason; memory may have run out";
}

absl::Status OpenSslFailure(std::string_view attempt) {
  return SystemFailure("OpenSSL cannot ", attempt, ": ", TakeOpenSslReason());
}

}  // namespace fusecomm
