#include "comm/transport/ucx/context.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/os/descriptor.h"
#include "comm/os/machine.h"
#include "comm/transport/ucx/defaults.h"
#include "comm/transport/ucx/kept_signals.h"
#include "comm/transport/ucx/rdma_devices.h"

namespace fusecomm::ucx {
namespace {

absl::Status LacksDriver(const Api& api, const absl::Status& of_starting) {
  const bool is_restricted = UserSetting("UCX_TLS") || UserSetting("UCX_NET_DEVICES");
  return Unsupported(api.path, " finds no transport for ", absl::StrJoin(RdmaDevices(), ", "),
                     is_restricted ? "; check UCX_TLS and UCX_NET_DEVICES"
                                   : "; it may lack its drivers, which RPMs have in ucx-ib",
                     of_starting.ok() ? "" : absl::StrCat(" (", of_starting.message(), ")"));
}

absl::Status CheckSpare(int descriptors) {
  // UCX's pool of received messages grows by half of this at a time.
  constexpr size_t kAddressSpaceBytes = size_t{72} << 20;
  FUSECOMM_RETURN_IF_ERROR(CheckSpareDescriptors(descriptors));
  return CheckSpareAddressSpace(kAddressSpaceBytes);
}

}  // namespace

absl::Status CheckResourcesToStart() { return CheckSpare(24); }
absl::Status CheckResourcesToGoOn() { return CheckSpare(2); }

absl::StatusOr<std::shared_ptr<Context>> Context::Start(const Options& options,
                                                        const std::string& only_devices) {
  FUSECOMM_ASSIGN_OR_RETURN(const Api* api, Api::Get());
  const KeptSignals kept;
  ucp_config_t* config = nullptr;
  FUSECOMM_RETURN_IF_ERROR(
      api->Check("read its settings", api->ucp_config_read(nullptr, nullptr, &config)));
  const absl::Cleanup release = [&] { api->ucp_config_release(config); };
  auto settings = DefaultSettings(*api, options.use == Use::kRdmaOnly);
  if (!only_devices.empty()) settings.emplace_back("NET_DEVICES", only_devices);
  for (const auto& [name, value] : settings) {
    FUSECOMM_RETURN_IF_ERROR(
        api->Check("set " + name, api->ucp_config_modify(config, name.c_str(), value.c_str())));
  }
  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_TAG_SENDER_MASK |
                    UCP_PARAM_FIELD_MT_WORKERS_SHARED | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
      .features = UCP_FEATURE_TAG | (options.polls ? uint64_t{0} : uint64_t{UCP_FEATURE_WAKEUP}),
      .tag_sender_mask = kSenderMask,
      .mt_workers_shared = 1,
      .estimated_num_eps = static_cast<size_t>(options.ranks)};
  ucp_context_h handle = nullptr;
  FUSECOMM_RETURN_IF_ERROR(api->Check(
      "start", api->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &handle)));
  return std::make_shared<Context>(*api, handle, options.polls);
}

// Only a context shows what UCX makes of the devices and the settings. It opens no port by itself.
absl::StatusOr<std::shared_ptr<Context>> Context::Create(Options options) {
  FUSECOMM_ASSIGN_OR_RETURN(const Api* api, Api::Get());
  FUSECOMM_RETURN_IF_ERROR(CheckResourcesToStart());
  if (options.use == Use::kAsTold && !UserSetting("UCX_TLS") && CheckRdmaDevices().ok()) {
    if (auto rdma = Create({Use::kRdmaOnly, options.ranks, options.polls}); rdma.ok()) return rdma;
  }
  absl::StatusOr<std::shared_ptr<Context>> context = Start(options, "");
  std::string only_devices;
  if (options.use == Use::kRdmaOnly) {
    const std::string ports = context.ok() ? (*context)->RdmaPorts() : "";
    if (ports.empty()) return LacksDriver(*api, context.status());
    if ((*context)->Has("tcp")) only_devices = ports;
  }
  // EFA has no events, and UCX passes over its transports when it is asked for them.
  const bool must_poll = context.ok() && (*context)->Has("srd") && !options.polls;
  if (only_devices.empty() && !must_poll) return context;
  context = nullptr;
  options.polls |= must_poll;
  return Start(options, only_devices);
}

Context::Context(const Api& api, ucp_context_h handle, bool polls)
    : api_(api), handle_(handle), polls_(polls) {
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) return;
  api_.ucp_context_print_info(handle_, stream);
  std::fclose(stream);
  // UCX has no query for this. Its lines read "#  resource 1  :  md 1  dev 1  flags -- tcp/lo".
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (line.find(" resource ") != std::string_view::npos) {
      transports_.emplace_back(line.substr(line.rfind(' ') + 1));
    }
  }
  std::free(text);
}

bool Context::Has(std::string_view transport) const {
  return std::ranges::any_of(transports_, [&](std::string_view each) {
    return each.substr(0, each.find('/')) == transport;
  });
}

// As UCX_NET_DEVICES lists them.
std::string Context::RdmaPorts() const {
  const std::vector<std::string> devices = RdmaDevices();
  std::set<std::string> ports;
  for (const std::string& each : transports_) {
    const std::string port = each.substr(each.find('/') + 1);
    if (const size_t colon = port.rfind(':');
        colon != std::string::npos && std::ranges::count(devices, port.substr(0, colon)) > 0)
      ports.insert(port);
  }
  return absl::StrJoin(ports, ",");
}

std::shared_ptr<void> Context::Register(std::span<std::byte> memory) {
  const ucp_mem_map_params_t params{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = memory.data(),
      .length = memory.size()};
  ucp_mem_h handle = nullptr;
  if (memory.empty() || RdmaPorts().empty() ||
      api_.ucp_mem_map(handle_, &params, &handle) != UCS_OK)
    return nullptr;
  {
    const MutexLock lock(mutex_);
    registrations_[memory.data()] = {memory.data() + memory.size(), handle};
  }
  return {memory.data(),
          [self = shared_from_this(), handle, generation = ForkGeneration()](void* data) {
            if (generation != ForkGeneration()) return;
            const MutexLock lock(self->mutex_);
            self->registrations_.erase(data);
            self->api_.ucp_mem_unmap(self->handle_, handle);
          }};
}

ucp_mem_h Context::RegistrationOf(const void* data, size_t bytes) const {
  const MutexLock lock(mutex_);
  const auto after = registrations_.upper_bound(data);
  if (after == registrations_.begin()) return nullptr;
  const Registration& last = std::prev(after)->second;
  return std::less_equal<>()(static_cast<const std::byte*>(data) + bytes, last.end) ? last.handle
                                                                                    : nullptr;
}

}  // namespace fusecomm::ucx
