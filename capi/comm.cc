#include "capi/comm.h"

#include "comm/bootstrap/rendezvous.h"
#include "comm/bootstrap/store.h"
#include "comm/groups/groups.h"
#include "comm/monitor/tracer.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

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

}  // namespace

namespace fusecomm::capi {

absl::StatusOr<Settings> Override(Settings settings, const fusecomm_comm_options& options) {
  FUSECOMM_ASSIGN_OR_RETURN(const Duration timeout, TimeoutOf(options.timeout_seconds));
  if (timeout > Duration::zero()) settings.timeout = timeout;
  if (options.backend < FUSECOMM_BACKEND_DEFAULT || options.backend > FUSECOMM_BACKEND_TCP) {
    return Invalid("backend ", options.backend, " is not one of the FUSECOMM_BACKEND_* values");
  }
  if (options.backend != FUSECOMM_BACKEND_DEFAULT) {
    settings.backend = static_cast<BackendChoice>(options.backend - FUSECOMM_BACKEND_AUTO);
  }
  if (options.no_progress_thread != 0) settings.progress_thread = false;
  if (options.host_name != nullptr) settings.host_name = options.host_name;
  if (options.log != nullptr) {
    settings.log = [log = options.log, context = options.log_context](LogLevel level,
                                                                      const std::string& message) {
      log(static_cast<fusecomm_log_level>(level), message.c_str(), context);
    };
  }
  if (options.gpu < 0) return Invalid("gpu is ", options.gpu, "; it must be 0 or FUSECOMM_GPU(n)");
  if (options.gpu > 0) settings.gpu = options.gpu - FUSECOMM_GPU(0);
  if (options.sharp != FUSECOMM_SHARP_DEFAULT) {
    FUSECOMM_ASSIGN_OR_RETURN(settings.sharp, SharpModeOf(options.sharp, settings));
  }
  settings.reproducible |= options.reproducible != 0;
  settings.compare_gpu_calls |= options.compare_gpu_calls != 0;
  return settings;
}

absl::Status HandOut(absl::StatusOr<std::shared_ptr<Communicator>> created, fusecomm_comm** comm) {
  if (created.ok() && *created != nullptr) *comm = new fusecomm_comm{std::exchange(*created, {})};
  return created.status();
}

absl::StatusOr<Settings> GroupSettings(const fusecomm_comm* parent,
                                       const fusecomm_comm_options* given, fusecomm_comm** group) {
  FUSECOMM_REQUIRE(group);
  *group = nullptr;
  FUSECOMM_REQUIRE(parent);
  FUSECOMM_RETURN_IF_ERROR(parent->comm->CheckProcess());
  FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_comm_options options, ReadSized(given));
  if (options.rank != 0 || options.world_size != 0 || options.rendezvous != nullptr ||
      options.store != nullptr) {
    return Invalid("a group takes its ranks from its parent, not from the options");
  }
  return Override(fusecomm::GroupSettings(*parent->comm), options);
}

}  // namespace fusecomm::capi

fusecomm_status fusecomm_comm_create(const fusecomm_comm_options* options, fusecomm_comm** comm) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    *comm = nullptr;
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_comm_options known, ReadSized(options));
    FUSECOMM_ASSIGN_OR_RETURN(Settings settings, Settings::FromEnvironment());
    FUSECOMM_ASSIGN_OR_RETURN(settings, Override(settings, known));
    FUSECOMM_ASSIGN_OR_RETURN(const RankInfo rank_info, RankInfoOf(known));
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_store store, ReadSized(known.store));
    settings.local_rank = rank_info.local_rank;
    FUSECOMM_ASSIGN_OR_RETURN(settings.tracer, Tracer::OfThisProcess(rank_info.rank));
    CallbackStore callbacks(store);
    std::unique_ptr<Bootstrap> bootstrap;
    if (known.store != nullptr) {
      FUSECOMM_REQUIRE(store.set);
      FUSECOMM_REQUIRE(store.get);
      bootstrap = MakeStoreBootstrap(callbacks, rank_info);
    } else {
      FUSECOMM_ASSIGN_OR_RETURN(bootstrap, MakeRendezvous(rank_info));
    }
    // Without a progress thread, one caller may count on driving all of its ranks.
    const bool may_be_a_thread =
        known.store == nullptr && rank_info.size > 1 && settings.progress_thread;
    std::shared_ptr<void> arrival;
    FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<Runtime> runtime,
                              may_be_a_thread ? Runtime::OfRank(rank_info.rendezvous, arrival)
                                              : Runtime::OfThisProcess());
    return HandOut(Communicator::Create(std::move(runtime), *bootstrap, settings), comm);
  });
}

fusecomm_status fusecomm_comm_destroy(fusecomm_comm* comm) {
  return DestroyHandle(comm, comm != nullptr && comm->comm->inherited(),
                       [&] { return comm->comm->Close(); });
}

fusecomm_status fusecomm_comm_destroy_within(fusecomm_comm* comm, double seconds) {
  return DestroyHandle(comm, comm != nullptr && comm->comm->inherited(), [&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Duration patience, TimeoutOf(seconds));
    return comm->comm->Close(std::isinf(seconds) ? Time::max() : Now() + patience);
  });
}

fusecomm_status fusecomm_comm_abort(fusecomm_comm* comm, const char* reason) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    comm->comm->Abort(reason == nullptr ? "" : reason);
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_comm_check(fusecomm_comm* comm) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    return comm->comm->health();
  });
}

fusecomm_status fusecomm_comm_open_gpu(fusecomm_comm* comm, int ordinal) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    return comm->comm->Open(MemoryKind::kDevice, ordinal).status();
  });
}

int fusecomm_comm_rank(const fusecomm_comm* comm) {
  return comm == nullptr ? -1 : comm->comm->rank();
}

int fusecomm_comm_size(const fusecomm_comm* comm) {
  return comm == nullptr ? -1 : comm->comm->size();
}

fusecomm_status fusecomm_comm_get_info(const fusecomm_comm* comm, fusecomm_comm_info* info) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    const Topology& topology = comm->comm->topology();
    const int rank = comm->comm->rank();
    const int host = topology.HostOf(rank);
    const Backend& backend = comm->comm->BackendFor(MemoryKind::kHost);
    const OtherHosts* const hosts = backend.parts().other_hosts;
    const Memory* gpu = comm->comm->AllocatorFor(MemoryKind::kDevice).memory();
    const Engine::Lock lock(comm->comm->runtime()->engine());
    return WriteSized({.backend = backend.name(),
                       .hosts = topology.host_count(),
                       .host = host,
                       .local_rank = topology.LocalRankOf(rank),
                       .local_size = static_cast<int32_t>(topology.RanksOn(host).size()),
                       .connections = hosts != nullptr ? hosts->connections() : 0,
                       .gpu = gpu != nullptr ? gpu->ordinal() : -1},
                      info);
  });
}

fusecomm_status fusecomm_comm_split(fusecomm_comm* parent, int colour, int key,
                                    const fusecomm_comm_options* options, fusecomm_comm** group) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Settings settings, GroupSettings(parent, options, group));
    return HandOut(Split(*parent->comm, colour, key, settings), group);
  });
}

fusecomm_status fusecomm_comm_create_group(fusecomm_comm* parent, const int* ranks, size_t count,
                                           const fusecomm_comm_options* options,
                                           fusecomm_comm** group) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Settings settings, GroupSettings(parent, options, group));
    FUSECOMM_REQUIRE(ranks);
    return HandOut(CreateGroup(*parent->comm, {ranks, count}, settings), group);
  });
}
