// What this folder's uses of OpenSSL share.
#pragma once

#include <string_view>

#include "comm/os/status.h"

namespace fusecomm {

// Before any other use of it, as often as one likes.
void StartOpenSsl();

std::string OpenSslVersion();

// OpenSSL's reason for this thread's last failure, which it then forgets.
std::string TakeOpenSslReason();
absl::Status OpenSslFailure(std::string_view attempt);

inline const unsigned char* BytesOf(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}
inline unsigned char* WritableBytesOf(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

}  // namespace fusecomm
