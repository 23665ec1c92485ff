// How a new process finds a running job. Every rank listens on the same port of its host, so none
// is special and none needs a thread: a joiner waits in the kernel's queue until its rank looks.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "comm/bootstrap/frames.h"
#include "comm/os/fork_guard.h"

namespace fusecomm {

struct JoinTerms {
  std::string addresses;  // Of any of the job's hosts, as host:port with commas between.
  std::string secret;
  std::string plan;  // Any text, which must be the same on both sides.
};

class JoinListener {
 public:
  // On the first address's port, and only locally if all of them are local.
  static absl::StatusOr<std::unique_ptr<JoinListener>> Open(JoinTerms terms);

  // Never blocks. Refuses those with other terms or another version, and tells them why.
  bool HasJoiner();
  FramedSocket TakeJoiner();

 private:
  struct Stranger {
    FramedSocket socket;
    std::string challenge;
    bool is_trusted = false;
  };

  JoinListener(JoinTerms terms, Descriptor listener)
      : terms_(std::move(terms)), listener_(std::move(listener)), fork_guard_({listener_.get()}) {}
  // Whether to keep it.
  bool Examine(Stranger& stranger) const;

  const JoinTerms terms_;
  Descriptor listener_;
  ForkGuard fork_guard_;
  std::deque<Stranger> strangers_;
};

// A connection to a rank that has been told who we are. PeerLost if no rank listens any more.
absl::StatusOr<FramedSocket> AskToJoin(const JoinTerms& terms, Time deadline);

}  // namespace fusecomm
