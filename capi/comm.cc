#include "capi/comm.h"

#include "comm/groups/groups.h"

using namespace fusecomm;
using namespace fusecomm::capi;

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
  settings.urgent_lane |= options.urgent_lane != 0;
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
      HasOtherStartUp(options)) {
    return Invalid("a group takes its ranks from its parent, not from the options");
  }
  return Override(fusecomm::GroupSettings(*parent->comm), options);
}

}  // namespace fusecomm::capi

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
