#include "comm/bootstrap/store.h"

#include "comm/bootstrap/store_attempt.h"
#include "comm/core/wire.h"
#include "comm/membership/job_ids.h"
#include "comm/membership/secret.h"
#include "comm/os/interfaces.h"
#include "comm/security/key_pair.h"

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

// The ranks first exchange public keys. Every later entry is signed with the secret, over those
// keys, and rank 0's first one has a random key sealed for each rank. The job's key follows from
// that and the secret, so that nothing in the store gives it away.
class StoreBootstrap final : public Bootstrap {
 public:
  StoreBootstrap(Store& store, const RankInfo& rank_info)
      : Bootstrap(rank_info.rank, rank_info.size, {Key::Random()}),
        store_(store),
        secret_(rank_info.secret) {
    if (!rank_info.store_host.empty() && size() > 1)
      admission_.own_host = SourceAddressTowards(rank_info.store_host);
  }

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    const bool is_first = !attempt_;
    if (is_first) {
      FUSECOMM_ASSIGN_OR_RETURN(StoreAttempt first, StoreAttempt::Enter(store_, rank(), size()));
      attempt_.emplace(std::move(first));
    }
    for (;;) {
      absl::StatusOr<std::vector<std::string>> all =
          is_first ? Meet(own, deadline) : GatherSigned(own, deadline);
      if (all.ok()) return all;
      if (!attempt_->is_superseded()) return attempt_->Abandon(all.status());
      FUSECOMM_ASSIGN_OR_RETURN(StoreAttempt next, attempt_->EnterNext());
      attempt_.emplace(std::move(next));
    }
  }

  absl::StatusOr<std::vector<std::string>> Meet(std::string_view own, Deadline& deadline) {
    FUSECOMM_ASSIGN_OR_RETURN(const KeyPair pair, KeyPair::Generate());
    WireWriter introduction;
    introduction.Text(pair.public_key()).Text(SaltFor(secret_)).Text(OwnJobIds());
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> introductions,
                              attempt_->Gather(introduction.bytes(), deadline));
    const Introduction first = Introduction::Decode(introductions[0]);
    FUSECOMM_ASSIGN_OR_RETURN(const Key secret, KeyOfSecret(secret_, first.salt));
    signing_key_ = secret.For(EncodeTable(introductions));
    signed_rounds_ = 0;

    const Key random = Key::Random();
    WireWriter entry;
    entry.Text(own);
    for (int peer = 0; peer < size() && rank() == 0; ++peer) {
      FUSECOMM_ASSIGN_OR_RETURN(
          const std::string sealed,
          KeyPair::Seal(random, Introduction::Decode(introductions[peer]).public_key));
      entry.Text(sealed);
    }
    FUSECOMM_ASSIGN_OR_RETURN(std::vector<std::string> all, GatherSigned(entry.bytes(), deadline));
    // Only now is it certain that no introduction is left over from an earlier launch.
    attempt_->NoteAllPresent();
    for (int peer = 1; peer < size(); ++peer) {
      FUSECOMM_RETURN_IF_ERROR(WithContext(
          absl::StrCat("rank ", peer, " is of another job than rank 0"),
          CheckSameJob(first.job_ids, Introduction::Decode(introductions[peer]).job_ids)));
    }

    WireReader sealed_keys(all[0]);
    for (int skipped = 0; skipped <= rank(); ++skipped) sealed_keys.Text();
    FUSECOMM_ASSIGN_OR_RETURN(const Key opened, pair.Open(sealed_keys.Text()));
    admission_.job_key = signing_key_.For(opened.bytes());
    for (std::string& each : all) each = std::string(WireReader(each).Text());
    return all;
  }

  absl::StatusOr<std::vector<std::string>> GatherSigned(std::string_view own, Deadline& deadline) {
    const auto claim = [round = ++signed_rounds_](int rank, std::string_view text) {
      return WireWriter().Number(round).Number(rank).Text(text).bytes();
    };
    FUSECOMM_ASSIGN_OR_RETURN(
        std::vector<std::string> all,
        attempt_->Gather(WireWriter().Text(own).Text(signing_key_.Sign(claim(rank(), own))).bytes(),
                         deadline));
    for (int peer = 0; peer < size(); ++peer) {
      WireReader reader(all[peer]);
      std::string text(reader.Text());
      if (!signing_key_.Verify(claim(peer, text), reader.Text())) {
        return Mismatch("rank ", peer, " and rank ", rank(),
                        " have different keys. Unless they are ", "of different jobs, ",
                        kHowToShareASecret);
      }
      all[peer] = std::move(text);
    }
    return all;
  }

  Store& store_;
  const std::string secret_;
  std::optional<StoreAttempt> attempt_;
  Key signing_key_;
  uint64_t signed_rounds_ = 0;
};

}  // namespace

std::unique_ptr<Bootstrap> MakeStoreBootstrap(Store& store, const RankInfo& rank_info) {
  return std::make_unique<StoreBootstrap>(store, rank_info);
}

}  // namespace fusecomm
