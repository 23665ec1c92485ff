// The listening side of a rendezvous. It makes the job's key and gives it to each rank that it
// admits. In each round it then gathers an entry from every rank, and hands all of them out.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/hello.h"

namespace fusecomm {

class Hub {
 public:
  // Rank 0's, in a job of `size`. `place` is for messages.
  Hub(std::optional<Acceptor> acceptor, std::string place, std::string_view job, int size);
  // That of a process which takes no part. It learns the size from the first rank to arrive.
  Hub(Acceptor acceptor, std::string place, std::string_view job);

  const Admission& admission() const { return admission_; }

  // `own` counts only in rank 0's hub. All ranks are told of a failure.
  absl::StatusOr<std::vector<std::string>> Round(std::string_view own, Deadline& deadline);

 private:
  using Entry = std::optional<std::string>;

  int size() const { return static_cast<int>(members_.size()); }
  // Handles whatever arrives next, if anything does soon.
  void Serve(Deadline& deadline);
  void Admit(FramedSocket socket, const Hello& hello, Deadline& deadline);
  void ReadEntry(int rank);
  absl::Status Timeout() const;
  void SpreadFailure(Deadline& deadline);

  std::optional<Acceptor> acceptor_;
  const std::string place_;
  const uint64_t job_hash_;
  const int first_member_;  // 1 if this is rank 0.
  Admission admission_{Key::Random()};
  std::vector<FramedSocket> members_;
  std::vector<Entry> entries_;
  int joined_ = first_member_;
  int first_to_arrive_ = 0;  // Whose world size the others must have.
  absl::Status failure_;
};

}  // namespace fusecomm
