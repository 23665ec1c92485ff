#include "comm/bootstrap/store.h"

#include "comm/bootstrap/key_agreement.h"
#include "comm/bootstrap/store_attempt.h"

namespace fusecomm {
namespace {

class StoreBootstrap final : public Bootstrap {
 public:
  StoreBootstrap(Store& store, const RankInfo& rank_info)
      : Bootstrap(rank_info.rank, rank_info.size, KeyAgreement::FirstAdmission(rank_info)),
        store_(store),
        agreement_(
            rank_info,
            [this](std::string_view own, Deadline& deadline) {
              return attempt_->Gather(own, deadline);
            },
            // Only then is it certain that no entry is left over from an earlier launch.
            [this] { attempt_->NoteAllPresent(); }) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    const bool is_first = attempt_ == nullptr;
    if (is_first) FUSECOMM_RETURN_IF_ERROR(Enter(StoreAttempt::Enter(store_, rank(), size())));
    for (;;) {
      absl::StatusOr<std::vector<std::string>> all =
          is_first ? agreement_.Meet(own, admission_.job_key, deadline)
                   : agreement_.GatherSigned(own, deadline);
      if (all.ok()) return all;
      if (!attempt_->is_superseded()) return attempt_->Abandon(all.status());
      FUSECOMM_RETURN_IF_ERROR(Enter(attempt_->EnterNext()));
    }
  }

  absl::Status Enter(absl::StatusOr<StoreAttempt> attempt) {
    FUSECOMM_RETURN_IF_ERROR(attempt.status());
    attempt_ = std::make_unique<StoreAttempt>(*std::move(attempt));
    return absl::OkStatus();
  }

  Store& store_;
  std::unique_ptr<StoreAttempt> attempt_;
  KeyAgreement agreement_;
};

}  // namespace

std::unique_ptr<Bootstrap> MakeStoreBootstrap(Store& store, const RankInfo& rank_info) {
  return std::make_unique<StoreBootstrap>(store, rank_info);
}

}  // namespace fusecomm
