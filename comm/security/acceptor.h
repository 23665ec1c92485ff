// Takes connections from a listening socket, and lets through those that prove a key and then say
// who they are. The others are strangers, which cost a bounded number of descriptors for a bounded
// time.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "comm/security/framed_socket.h"

namespace fusecomm {

inline constexpr size_t kMaxHelloBytes = 4096;
inline constexpr size_t kMaxStrangers = 64;

class Acceptor {
 public:
  struct Admitted {
    FramedSocket socket;
    std::string hello;  // Its first frame.
  };

  // Each connection first gets `greeting`, in the clear. `expected` of them may come at once,
  // beside kMaxStrangers.
  Acceptor(Descriptor listener, TlsStream::KeyLookup lookup, std::string greeting, size_t expected)
      : listener_(std::move(listener)),
        lookup_(std::move(lookup)),
        greeting_(std::move(greeting)),
        capacity_(kMaxStrangers + expected) {}

  // Never waits.
  std::vector<Admitted> Advance();
  void AddAwaited(std::vector<pollfd>& descriptors) const;

  // Why the last Advance() could not take a connection, such as for lack of descriptors.
  const absl::Status& trouble() const { return trouble_; }
  // How many have come with another key.
  int refused() const { return refused_; }

 private:
  struct Stranger {
    FramedSocket socket;
    Time since;
    bool has_proved_key = false;
  };

  absl::StatusOr<bool> AcceptOne();
  // Whether it is still to be waited for.
  bool Examine(Stranger& stranger, std::vector<Admitted>& admitted);

  PrivateSocket listener_;
  TlsStream::KeyLookup lookup_;
  std::string greeting_;
  size_t capacity_;
  std::list<Stranger> strangers_;
  absl::Status trouble_;
  int refused_ = 0;
};

}  // namespace fusecomm
