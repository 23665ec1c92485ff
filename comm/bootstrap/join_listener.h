// How a new process finds a running job. Every rank listens on the same port of its host, so none
// is special and none needs a thread: a joiner waits in the kernel's queue until its rank looks.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "comm/bootstrap/hello.h"

namespace fusecomm {

struct JoinTerms {
  std::string addresses;  // Of any of the job's hosts, as host:port with commas between.
  std::string secret;
  std::string plan;             // Any text, which must be the same on both sides.
  std::optional<int> replaces;  // The joiner's wish: the original number of a lost rank.
};

struct Joiner {
  FramedSocket socket;
  std::optional<int> replaces;
};

class JoinListener {
 public:
  // On the first address's port, and only locally if all of them are local.
  static absl::StatusOr<std::unique_ptr<JoinListener>> Open(JoinTerms terms);

  // Never blocks. Refuses those with other terms or another version, and tells them why.
  bool HasJoiner();
  Joiner TakeJoiner();

 private:
  JoinListener(JoinTerms terms, Acceptor acceptor)
      : terms_(std::move(terms)), acceptor_(std::move(acceptor)) {}
  absl::Status Check(const Hello& hello) const;

  const JoinTerms terms_;
  Acceptor acceptor_;
  std::deque<Joiner> joiners_;
};

// A connection to a rank that has been told who we are. PeerLost if no rank listens any more.
absl::StatusOr<FramedSocket> AskToJoin(const JoinTerms& terms, Deadline& deadline);

}  // namespace fusecomm
