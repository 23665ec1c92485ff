// Agrees on the job's key over a host framework's channel, which others may be able to read.
//
// The ranks first exchange public keys. Every later entry is signed with the secret, over those
// keys. Rank 0 then seals a random key for other ranks, which pass it on. The job's key follows
// from that and the secret, so that nothing on the channel gives it away.
#pragma once

#include <functional>

#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/launcher.h"
#include "comm/security/key_pair.h"

namespace fusecomm {

class KeyAgreement {
 public:
  using Entries = std::vector<std::string>;
  // Every rank's `own`, as the channel delivers it.
  using Gather = std::function<absl::StatusOr<Entries>(std::string_view own, Deadline& deadline)>;

  // `all_present` is called once every rank has signed an entry.
  KeyAgreement(const RankInfo& rank_info, Gather gather, std::function<void()> all_present = {})
      : rank_(rank_info.rank),
        size_(rank_info.size),
        secret_(rank_info.secret),
        gather_(std::move(gather)),
        all_present_(std::move(all_present)) {}

  // What a rank has before it meets the others.
  static Admission FirstAdmission(const RankInfo& rank_info);

  // The first round, which may be repeated. It sets `job_key`.
  absl::StatusOr<Entries> Meet(std::string_view own, Key& job_key, Deadline& deadline);
  // A later one.
  absl::StatusOr<Entries> GatherSigned(std::string_view own, Deadline& deadline);

 private:
  absl::StatusOr<Entries> Spread(const KeyPair& pair, const Entries& introductions,
                                 std::string_view own, Key& random, Deadline& deadline);

  const int rank_;
  const int size_;
  const std::string secret_;
  const Gather gather_;
  const std::function<void()> all_present_;
  Key signing_key_;
  uint64_t signed_rounds_ = 0;
};

}  // namespace fusecomm
