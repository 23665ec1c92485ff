#include "capi/comm.h"
#include "comm/bootstrap/launcher.h"
#include "comm/groups/grow.h"

using namespace fusecomm;
using namespace fusecomm::capi;

struct fusecomm_listener {
  std::unique_ptr<JoinListener> listener;
  uint32_t fork_generation = ForkGeneration();
};

namespace {

absl::StatusOr<Regrouping> RegroupingOf(const fusecomm_comm* old, double wait_seconds,
                                        const fusecomm_comm_options* options,
                                        fusecomm_comm** made) {
  FUSECOMM_ASSIGN_OR_RETURN(Settings settings, GroupSettings(old, options, made));
  FUSECOMM_ASSIGN_OR_RETURN(const Duration patience, TimeoutOf(wait_seconds));
  settings.is_group = old->comm->settings().is_group;
  return Regrouping{patience > Duration::zero() ? patience : settings.timeout, settings};
}

absl::StatusOr<JoinTerms> TermsOf(const fusecomm_join_options* given) {
  FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_join_options options, ReadSized(given));
  const RankInfo launched = RankInfoIfLaunched();
  JoinTerms terms{.secret = EnvironmentVariable("FUSECOMM_SECRET").value_or("")};
  for (const std::string& each :
       {EnvironmentVariable("FUSECOMM_JOIN").value_or(""),
        EnvironmentVariable("FUSECOMM_RENDEZVOUS").value_or(""), BesideTorchStore().value_or("")}) {
    if (terms.addresses.empty()) terms.addresses = each;
  }
  if (options.replace != 0) terms.replaces = launched.rank;
  if (options.addresses != nullptr) terms.addresses = options.addresses;
  if (options.secret != nullptr) terms.secret = options.secret;
  if (options.plan != nullptr) terms.plan = options.plan;
  return terms;
}

}  // namespace

fusecomm_status fusecomm_comm_shrink(fusecomm_comm* comm, double wait_seconds,
                                     const fusecomm_comm_options* options, fusecomm_comm** shrunk) {
  return fusecomm_comm_exclude(comm, nullptr, 0, wait_seconds, options, shrunk);
}

fusecomm_status fusecomm_comm_exclude(fusecomm_comm* comm, const int* ranks, size_t count,
                                      double wait_seconds, const fusecomm_comm_options* options,
                                      fusecomm_comm** shrunk) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(Regrouping how, RegroupingOf(comm, wait_seconds, options, shrunk));
    if (count > 0) FUSECOMM_REQUIRE(ranks);
    how.excluded.assign(ranks, ranks + count);
    return HandOut(Shrink(*comm->comm, how), shrunk);
  });
}

fusecomm_status fusecomm_comm_abort_with_groups(fusecomm_comm* comm, const char* reason) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    comm->comm->AbortWithGroups(reason == nullptr ? "" : reason);
    return absl::OkStatus();
  });
}

int fusecomm_comm_original_rank(const fusecomm_comm* comm, int rank) {
  return rank >= 0 && rank < fusecomm_comm_size(comm) ? comm->comm->numbering.originals[rank] : -1;
}

fusecomm_status fusecomm_comm_agree(fusecomm_comm* comm, int* yes, double wait_seconds,
                                    fusecomm_comm** shrunk) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Regrouping how,
                              RegroupingOf(comm, wait_seconds, nullptr, shrunk));
    FUSECOMM_REQUIRE(yes);
    FUSECOMM_ASSIGN_OR_RETURN(const Agreement agreement,
                              Agree(*comm->comm, std::exchange(*yes, 0) != 0, how));
    *yes = agreement.is_yes ? 1 : 0;
    return HandOut(agreement.shrunk, shrunk);
  });
}

fusecomm_status fusecomm_listener_create(const fusecomm_join_options* options,
                                         fusecomm_listener** listener) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(listener);
    *listener = nullptr;
    FUSECOMM_ASSIGN_OR_RETURN(JoinTerms terms, TermsOf(options));
    FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<JoinListener> opened,
                              JoinListener::Open(std::move(terms)));
    *listener = new fusecomm_listener{std::move(opened)};
    return absl::OkStatus();
  });
}

void fusecomm_listener_destroy(fusecomm_listener* listener) {
  if (listener != nullptr && listener->fork_generation == ForkGeneration()) delete listener;
}

int fusecomm_listener_has_joiner(fusecomm_listener* listener) {
  bool has_joiner = false;
  Guarded([&] {
    has_joiner = listener != nullptr && listener->fork_generation == ForkGeneration() &&
                 listener->listener->HasJoiner();
    return absl::OkStatus();
  });
  return has_joiner ? 1 : 0;
}

fusecomm_status fusecomm_comm_grow(fusecomm_comm* comm, fusecomm_listener* listener,
                                   double wait_seconds, fusecomm_comm** grown) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Regrouping how,
                              RegroupingOf(comm, wait_seconds, nullptr, grown));
    if (listener != nullptr && listener->fork_generation != ForkGeneration())
      return Invalid("this process is a fork; the listener belongs to its parent");
    return HandOut(Grow(*comm->comm, listener != nullptr ? listener->listener.get() : nullptr, how),
                   grown);
  });
}

fusecomm_status fusecomm_comm_join(const fusecomm_join_options* job,
                                   const fusecomm_comm_options* options, fusecomm_comm** comm) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    *comm = nullptr;
    FUSECOMM_RETURN_IF_ERROR(AwaitRank());
    FUSECOMM_ASSIGN_OR_RETURN(const JoinTerms terms, TermsOf(job));
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_comm_options known, ReadSized(options));
    if (known.rank != 0 || known.world_size != 0 || known.rendezvous != nullptr ||
        HasOtherStartUp(known))
      return Invalid("a joiner takes its rank from the job, not from the options");
    FUSECOMM_ASSIGN_OR_RETURN(Settings settings, Settings::FromEnvironment());
    FUSECOMM_ASSIGN_OR_RETURN(settings, Override(settings, known));
    settings.sharp = sharp::Mode::kOff;
    settings.local_rank = RankInfoIfLaunched().local_rank;
    FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<Runtime> runtime, Runtime::OfThisProcess());
    return HandOut(Join(runtime, terms, settings), comm);
  });
}

fusecomm_status fusecomm_await_rank() { return Guarded(AwaitRank); }

fusecomm_status fusecomm_give_up() {
  return Guarded([] { return WitnessLink().Tell(WitnessTopic::kGiveUp, ""); });
}
