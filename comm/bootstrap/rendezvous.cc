#include "comm/bootstrap/rendezvous.h"

#include "comm/bootstrap/hub.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/bootstrap/spoke.h"
#include "comm/membership/secret.h"

namespace fusecomm {
namespace {

class RankZero final : public Bootstrap {
 public:
  RankZero(RankInfo rank_info, RendezvousAddress address)
      : Bootstrap(0, rank_info.size), own_(std::move(rank_info)), address_(std::move(address)) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override {
    if (!hub_) {
      FUSECOMM_ASSIGN_OR_RETURN(std::optional<Acceptor> acceptor, Listen());
      hub_.emplace(std::move(acceptor), address_.text(), own_.job, size());
    }
    absl::StatusOr<std::vector<std::string>> all = hub_->Round(own, deadline);
    admission_ = hub_->admission();
    return all;
  }

  absl::StatusOr<std::optional<Acceptor>> Listen() const {
    if (size() == 1) return std::nullopt;
    absl::StatusOr<Descriptor> listener = address_.Listen();
    if (!listener.ok()) {
      return Error(listener.status().code(), listener.status().message(),
                   "; is another process rank 0 too? Set FUSECOMM_RENDEZVOUS to a free port");
    }
    return AcceptorFor(*std::move(listener), own_.secret, size());
  }

  const RankInfo own_;
  const RendezvousAddress address_;
  std::optional<Hub> hub_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Bootstrap>> MakeRendezvous(RankInfo rank_info) {
  FUSECOMM_RETURN_IF_ERROR(Validate(rank_info));
  if (rank_info.size == 1) return std::make_unique<RankZero>(rank_info, RendezvousAddress());
  FUSECOMM_ASSIGN_OR_RETURN(RendezvousAddress address, RendezvousAddress::Of(rank_info));
  if (IsBlank(rank_info.secret) && !address.is_local_socket()) {
    const absl::StatusOr<std::string> secret = SecretOfUser();
    const std::string why = absl::StrCat(
        secret.status().message(), "; a job on several hosts needs that key, or FUSECOMM_SECRET");
    if (secret.ok()) {
      rank_info.secret = *secret;
    } else if (!absl::IsInvalidArgument(secret.status()) && address.IsOnThisHost()) {
      address = address.ForThisHostOnly(why);  // Such a job can do without a home folder.
    } else {
      return Error(secret.status().code(), why);
    }
  }
  if (rank_info.rank == 0)
    return std::make_unique<RankZero>(std::move(rank_info), std::move(address));
  return std::make_unique<Spoke>(
      std::move(rank_info), HubAddress{address.text(), [address] { return address.Resolve(); }});
}

}  // namespace fusecomm
