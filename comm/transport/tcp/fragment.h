// On a connection, a message travels as fragments: a header, and then that many bytes. Fragments
// of different channels may alternate, so that news of a failure need not wait behind a gigabyte.
#pragma once

#include "comm/transport/transport.h"

namespace fusecomm::tcp {

inline constexpr size_t kMaxFragmentBytes = 2 * kMessageBytes;

struct FragmentHeader {
  Channel channel;
  uint32_t bytes;
  uint32_t is_last;
};

}  // namespace fusecomm::tcp
