// What arrives from a network, before and after the handshake.
#pragma once

#include <cstdlib>
#include <string_view>

namespace fusecomm {

inline void Require(bool holds) {
  if (!holds) std::abort();
}

// A stranger's bytes on a listening port.
void FuzzAcceptor(std::string_view bytes);
// The frames of start-up, of regrouping and to the launcher.
void FuzzFrames(std::string_view bytes);
// An open connection's fragments, with the control messages in them, to a rank with calls pending.
void FuzzConnection(std::string_view bytes);

}  // namespace fusecomm
