#include "capi/comm.h"
#include "comm/bootstrap/all_gather.h"
#include "comm/bootstrap/rendezvous.h"
#include "comm/bootstrap/store.h"
#include "comm/bootstrap/unique_id.h"
#include "comm/monitor/tracer.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

static_assert(sizeof(fusecomm_unique_id) == kUniqueIdBytes);

class CallbackStore final : public Store {
 public:
  explicit CallbackStore(const fusecomm_store& store) : store_(store) {}

  absl::Status Set(const std::string& key, std::string_view value) override {
    if (store_.set(store_.context, key.c_str(), value.data(), value.size()) == 0)
      return absl::OkStatus();
    return SystemFailure("the store failed to set '", key, "'");
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    for (std::string value(4096, '\0');;) {
      const size_t capacity = value.size();
      const int64_t length = store_.get(store_.context, key.c_str(), value.data(), capacity);
      if (length == FUSECOMM_STORE_MISSING) return std::nullopt;
      if (length < 0) return SystemFailure("the store failed to get '", key, "'");
      value.resize(length);
      if (value.size() <= capacity) return value;
    }
  }

 private:
  fusecomm_store store_;
};

absl::StatusOr<RankInfo> RankInfoOf(const fusecomm_comm_options& options) {
  RankInfo rank_info;
  if (options.world_size == 0) {
    if (options.rank != 0) return Invalid("a rank needs a world_size");
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<RankInfo> launched, RankInfoFromEnvironment());
    rank_info = launched.value_or(RankInfo());
  } else {
    rank_info = {.rank = options.rank,
                 .size = options.world_size,
                 .local_rank = RankInfoIfLaunched().local_rank,
                 .rendezvous = EnvironmentVariable("FUSECOMM_RENDEZVOUS").value_or(""),
                 .secret = EnvironmentVariable("FUSECOMM_SECRET").value_or("")};
  }
  if (options.rendezvous != nullptr) rank_info.rendezvous = options.rendezvous;
  if (options.secret != nullptr) rank_info.secret = options.secret;
  if (!RankInfoIfLaunched().all_local)
    rank_info.store_host = EnvironmentVariable("MASTER_ADDR").value_or("");
  FUSECOMM_RETURN_IF_ERROR(Validate(rank_info));
  return rank_info;
}

// How this rank meets the others.
struct Meeting {
  std::unique_ptr<Store> store;
  std::unique_ptr<Bootstrap> bootstrap;
  std::string name;  // The same for all of its ranks.
};

absl::StatusOr<Meeting> MeetingOf(const fusecomm_comm_options& options, const RankInfo& rank_info) {
  if (int{options.store != nullptr} + int{options.bootstrap != nullptr} +
          int{options.unique_id != nullptr} >
      1) {
    return Invalid("set only one of store, bootstrap and unique_id");
  }
  Meeting meeting{.name = absl::StrCat("a host's channel for ", rank_info.size)};
  if (options.store != nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_store store, ReadSized(options.store));
    FUSECOMM_REQUIRE(store.set);
    FUSECOMM_REQUIRE(store.get);
    meeting.store = std::make_unique<CallbackStore>(store);
    meeting.bootstrap = MakeStoreBootstrap(*meeting.store, rank_info);
  } else if (options.bootstrap != nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_bootstrap bootstrap, ReadSized(options.bootstrap));
    FUSECOMM_REQUIRE(bootstrap.all_gather);
    const auto all_gather = [bootstrap](std::string_view own, std::span<char> all) {
      const int result =
          bootstrap.all_gather(bootstrap.context, own.data(), all.data(), own.size());
      return result == 0 ? absl::OkStatus()
                         : SystemFailure("start-up: the host's all-gather returned ", result);
    };
    meeting.bootstrap = MakeAllGatherBootstrap(all_gather, rank_info);
  } else if (options.unique_id != nullptr) {
    meeting.name.assign(options.unique_id->bytes, kUniqueIdBytes);
    FUSECOMM_ASSIGN_OR_RETURN(meeting.bootstrap, MakeUniqueIdBootstrap(meeting.name, rank_info));
  } else {
    meeting.name = rank_info.rendezvous;
    FUSECOMM_ASSIGN_OR_RETURN(meeting.bootstrap, MakeRendezvous(rank_info));
  }
  return meeting;
}

// What a rank can do alone.
struct Preparation {
  Settings settings;
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<int> arrival;
};

absl::StatusOr<Preparation> Prepare(const fusecomm_comm_options& options, const RankInfo& rank_info,
                                    const std::string& meeting) {
  FUSECOMM_ASSIGN_OR_RETURN(Settings settings, Settings::FromEnvironment());
  Preparation prepared{.arrival = std::make_shared<int>(rank_info.rank)};
  FUSECOMM_ASSIGN_OR_RETURN(prepared.settings, Override(std::move(settings), options));
  prepared.settings.local_rank = rank_info.local_rank;
  FUSECOMM_ASSIGN_OR_RETURN(prepared.settings.tracer, Tracer::OfThisProcess(rank_info.rank));
  // Without a progress thread, one caller may count on driving all of its ranks.
  const bool may_be_a_thread = rank_info.size > 1 && prepared.settings.progress_thread;
  FUSECOMM_ASSIGN_OR_RETURN(prepared.runtime, may_be_a_thread
                                                  ? Runtime::OfRank(meeting, prepared.arrival)
                                                  : Runtime::OfThisProcess());
  return prepared;
}

}  // namespace

fusecomm_status fusecomm_get_unique_id(fusecomm_unique_id* id) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(id);
    FUSECOMM_ASSIGN_OR_RETURN(const Settings settings, Settings::FromEnvironment());
    FUSECOMM_ASSIGN_OR_RETURN(const std::string bytes,
                              MakeUniqueId(settings.ports, settings.interfaces, settings.timeout));
    *id = {};
    bytes.copy(id->bytes, sizeof(id->bytes));
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_comm_create(const fusecomm_comm_options* options, fusecomm_comm** comm) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    *comm = nullptr;
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_comm_options known, ReadSized(options));
    FUSECOMM_ASSIGN_OR_RETURN(const RankInfo rank_info, RankInfoOf(known));
    FUSECOMM_ASSIGN_OR_RETURN(const Meeting meeting, MeetingOf(known, rank_info));
    const absl::StatusOr<Preparation> prepared = Prepare(known, rank_info, meeting.name);
    // The others would wait in the host's all-gather for ever.
    if (Deadline unused(Duration::zero()); !prepared.ok() && known.bootstrap != nullptr)
      meeting.bootstrap->Share(prepared.status(), "", unused).IgnoreError();
    FUSECOMM_RETURN_IF_ERROR(prepared.status());
    return HandOut(Communicator::Create(prepared->runtime, *meeting.bootstrap, prepared->settings),
                   comm);
  });
}
