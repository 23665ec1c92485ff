#include "comm/bootstrap/key_agreement.h"

#include "comm/core/wire.h"
#include "comm/membership/job_ids.h"
#include "comm/membership/secret.h"
#include "comm/os/interfaces.h"

namespace fusecomm {
namespace {

// What a rank brings to the first round.
struct Introduction {
  std::string_view public_key;  // New for each start-up.
  std::string_view salt;        // Rank 0's counts.
  std::string_view job_ids;

  static Introduction Decode(std::string_view bytes) {
    WireReader reader(bytes);
    return {reader.Text(), reader.Text(), reader.Text()};
  }
};

}  // namespace

Admission KeyAgreement::FirstAdmission(const RankInfo& rank_info) {
  const bool knows_a_host = !rank_info.store_host.empty() && rank_info.size > 1;
  return {Key::Random(), knows_a_host ? SourceAddressTowards(rank_info.store_host) : ""};
}

absl::StatusOr<KeyAgreement::Entries> KeyAgreement::Meet(std::string_view own, Key& job_key,
                                                         Deadline& deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(const KeyPair pair, KeyPair::Generate());
  WireWriter introduction;
  introduction.Text(pair.public_key()).Text(SaltFor(secret_)).Text(OwnJobIds());
  FUSECOMM_ASSIGN_OR_RETURN(const Entries introductions, gather_(introduction.bytes(), deadline));
  const Introduction first = Introduction::Decode(introductions[0]);
  FUSECOMM_ASSIGN_OR_RETURN(const Key secret, KeyOfSecret(secret_, first.salt));
  signing_key_ = secret.For(EncodeTable(introductions));
  signed_rounds_ = 0;

  Key random = Key::Random();
  FUSECOMM_ASSIGN_OR_RETURN(Entries all, Spread(pair, introductions, own, random, deadline));
  for (int peer = 1; peer < size_; ++peer) {
    FUSECOMM_RETURN_IF_ERROR(WithContext(
        absl::StrCat("rank ", peer, " is of another job than rank 0"),
        CheckSameJob(first.job_ids, Introduction::Decode(introductions[peer]).job_ids)));
  }
  job_key = signing_key_.For(random.bytes());
  return all;
}

// Gives every rank rank 0's `random`, and gathers `own` on the way. In each round the ranks below
// `holders` have it, and each seals it for a bounded number of others: an all-gather pads every
// entry to the longest.
absl::StatusOr<KeyAgreement::Entries> KeyAgreement::Spread(const KeyPair& pair,
                                                           const Entries& introductions,
                                                           std::string_view own, Key& random,
                                                           Deadline& deadline) {
  constexpr int kFanOut = 32;
  Entries gathered;
  for (int holders = 1; holders == 1 || holders < size_; holders *= kFanOut) {
    const int reached = std::min(size_, holders * kFanOut);
    WireWriter entry;
    entry.Text(holders == 1 ? own : "");
    for (int peer = rank_ + holders; rank_ < holders && peer < reached; peer += holders) {
      FUSECOMM_ASSIGN_OR_RETURN(
          const std::string sealed,
          KeyPair::Seal(random, Introduction::Decode(introductions[peer]).public_key));
      entry.Text(sealed);
    }
    FUSECOMM_ASSIGN_OR_RETURN(const Entries all, GatherSigned(entry.bytes(), deadline));
    if (holders == 1) {
      if (all_present_) all_present_();
      for (const std::string& each : all) gathered.emplace_back(WireReader(each).Text());
    }
    if (rank_ < holders || rank_ >= reached) continue;
    WireReader sealed_keys(all[rank_ % holders]);
    for (int skipped = 0; skipped < rank_ / holders; ++skipped) sealed_keys.Text();
    FUSECOMM_ASSIGN_OR_RETURN(random, pair.Open(sealed_keys.Text()));
  }
  return gathered;
}

absl::StatusOr<KeyAgreement::Entries> KeyAgreement::GatherSigned(std::string_view own,
                                                                 Deadline& deadline) {
  const auto claim = [round = ++signed_rounds_](int rank, std::string_view text) {
    return WireWriter().Number(round).Number(rank).Text(text).bytes();
  };
  FUSECOMM_ASSIGN_OR_RETURN(
      Entries all,
      gather_(WireWriter().Text(own).Text(signing_key_.Sign(claim(rank_, own))).bytes(), deadline));
  for (int peer = 0; peer < size_; ++peer) {
    WireReader reader(all[peer]);
    std::string text(reader.Text());
    if (!signing_key_.Verify(claim(peer, text), reader.Text())) {
      return Mismatch("rank ", peer, " and rank ", rank_, " have different keys. Unless they are ",
                      "of different jobs, ", kHowToShareASecret);
    }
    all[peer] = std::move(text);
  }
  return all;
}

}  // namespace fusecomm
