#include "comm/communicator.h"

#include <array>

#include "comm/backend/shm/out_of_band.h"
#include "comm/control_collectives.h"
#include "comm/core/text.h"
#include "comm/init/init.h"
#include "comm/monitor/tracer.h"

namespace fusecomm {
namespace {

constexpr std::chrono::seconds kTimeToFinishOnClose(1);
// From this size on, waking the progress thread costs little beside the work itself.
constexpr size_t kUrgentBytes = 64 * kKiB;

absl::Status WaitFor(const absl::StatusOr<RequestPtr>& started) {
  return started.ok() ? (*started)->Wait() : started.status();
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Runtime> runtime, int rank, int size, Settings settings)
    : runtime_(std::move(runtime)),
      rank_(rank),
      size_(size),
      settings_(std::move(settings)),
      queue_(std::make_unique<OperationQueue>(engine(), rank, size, settings_)) {}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Create(
    std::shared_ptr<Runtime> runtime, Bootstrap& bootstrap, const Settings& settings,
    const std::function<void()>& after_bootstrap) {
  FUSECOMM_RETURN_IF_ERROR(settings.Validate());
  std::shared_ptr<Communicator> comm(
      new Communicator(std::move(runtime), bootstrap.rank(), bootstrap.size(), settings));
  FUSECOMM_ASSIGN_OR_RETURN(Connection connection,
                            Connect(*comm->runtime_, bootstrap, settings, *comm->queue_));
  if (after_bootstrap) after_bootstrap();
  if (settings.local_rank < 0)
    comm->settings_.local_rank = connection.topology.LocalRankOf(comm->rank_);
  comm->channel_ = std::move(connection.channel);
  comm->topology_ = std::move(connection.topology);
  comm->local_ = std::move(connection.local);
  comm->queue_->Connect(std::move(connection.backend));
  {
    const Engine::Lock lock(comm->engine());
    comm->engine().Attach(*comm->queue_);
  }
  comm->open_ = true;
  // Across hosts, even a rank that computes must accept connections and pass failures on.
  if (settings.progress_thread && comm->topology().host_count() > 1) {
    comm->engine().EnableProgressThread();
  }
  settings.Log(LogLevel::kInfo, comm->rank_,
               absl::StrCat("joined ", comm->size_, " ranks on ", comm->topology().host_count(),
                            " hosts over ", comm->backend_name()));
  if (settings.sharp != sharp::Mode::kOff) FUSECOMM_RETURN_IF_ERROR(comm->RequestSharp());
  return comm;
}

Communicator::~Communicator() { Close().IgnoreError(); }

int Communicator::connections() const {
  const Engine::Lock lock(engine());
  return queue_->backend().connections();
}

Settings Communicator::GroupSettings() const {
  Settings settings = settings_;
  settings.is_group = true;
  settings.sharp = sharp::Mode::kOff;
  if (gpu() >= 0) settings.gpu = gpu();
  return settings;
}

Counters Communicator::counters() const {
  const Engine::Lock lock(engine());
  return queue_->recorder().counters();
}

std::string Communicator::LastCalls() const {
  const Engine::Lock lock(engine());
  return queue_->recorder().Dump();
}

absl::Status Communicator::CheckProcess() const {
  if (!inherited()) return absl::OkStatus();
  return Invalid("this process is a fork; the communicator belongs to its parent");
}

absl::Status Communicator::Check(const Call& call) const {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  const absl::Status status = Validate(call, rank_, size_);
  return status.ok() ? status : WithContext(Name(call.collective), status);
}

absl::Status Communicator::Check(std::span<const Message> messages) const {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  for (const Message& message : messages) {
    absl::Status status = ValidateBuffer("the buffer", message.data, message.count, message.dtype);
    if (message.peer >= size_ || message.peer < (message.is_send ? 0 : kAnySource)) {
      status = Invalid("the peer is not a rank from 0 to ", size_ - 1);
    }
    if (!status.ok()) return WithContext(Describe(message), status);
  }
  return absl::OkStatus();
}

absl::Status Communicator::Run(const Call& call, const CallOptions& options) {
  if (options.location.memory == MemoryKind::kDevice) [[unlikely]]
    return WaitFor(Start(call, options));
  FUSECOMM_RETURN_IF_ERROR(Check(call));
  Operation operation;
  operation.call = &call;
  operation.options = &options;
  engine().Run(*queue_, operation);
  return operation.status();
}

absl::Status Communicator::Run(std::span<const Message> messages, const CallOptions& options) {
  if (options.location.memory == MemoryKind::kDevice) [[unlikely]]
    return WaitFor(Start(messages, options));
  FUSECOMM_RETURN_IF_ERROR(Check(messages));
  std::array<Operation::Transfer, 2> few;
  std::vector<Operation::Transfer> many(messages.size() > few.size() ? messages.size() : 0);
  Operation operation;
  operation.transfers = many.empty() ? std::span(few).first(messages.size()) : std::span(many);
  operation.options = &options;
  for (size_t i = 0; i < messages.size(); ++i) operation.transfers[i].message = messages[i];
  engine().Run(*queue_, operation);
  return operation.status();
}

RequestPtr Communicator::Launch(RequestPtr request, bool urgent) {
  if (settings_.progress_thread) engine().EnableProgressThread();
  engine().Start(*queue_, request, urgent);
  return request;
}

absl::StatusOr<RequestPtr> Communicator::Start(const Call& call, const CallOptions& options) {
  FUSECOMM_RETURN_IF_ERROR(Check(call));
  if (options.location.memory == MemoryKind::kDevice) return StartOnDevice(call, options);
  return Launch(std::make_shared<OwningOperation>(call, options),
                call.bytes() >= kUrgentBytes || !call.counts.empty());
}

absl::StatusOr<RequestPtr> Communicator::Start(std::span<const Message> messages,
                                               const CallOptions& options) {
  FUSECOMM_RETURN_IF_ERROR(Check(messages));
  if (options.location.memory == MemoryKind::kDevice) return StartOnDevice(messages, options);
  const bool urgent = std::ranges::any_of(
      messages, [](const Message& message) { return message.bytes() > kEagerMessageBytes; });
  return Launch(std::make_shared<OwningOperation>(messages, options), urgent);
}

absl::StatusOr<std::byte*> Communicator::Allocate(size_t bytes, MemoryKind memory) {
  if (bytes > kMaxBufferBytes) {
    return Invalid("alloc: ", FormatBytes(bytes), " is over the limit of 2^48 bytes");
  }
  FUSECOMM_RETURN_IF_ERROR(
      Run(Call{.collective = Collective::kAlloc,
               .count = bytes,
               .label = memory == MemoryKind::kDevice ? "device memory" : ""}));
  if (memory == MemoryKind::kDevice) return AllocateOnDevice(bytes);
  // All ranks see how much memory is free before any of them takes some.
  absl::StatusOr<std::unique_ptr<shm::Allocation>> allocation = local_->arena.Prepare(bytes);
  FUSECOMM_RETURN_IF_ERROR(WithContext("alloc", ShareStatus(*this, allocation.status())));
  FUSECOMM_RETURN_IF_ERROR(WithContext("alloc", ShareStatus(*this, (*allocation)->Reserve())));
  std::byte* const data = (*allocation)->data();
  const Engine::Lock lock(engine());
  local_->arena.Add(*std::move(allocation));
  return data;
}

absl::Status Communicator::CheckFreeable(const void* data, size_t bytes) const {
  if (bytes == 0) return Invalid("free: this communicator did not allocate that address");
  if (!queue_->Uses(static_cast<const std::byte*>(data), bytes)) return absl::OkStatus();
  return Invalid("free: a pending request still uses that memory; wait for it first");
}

absl::Status Communicator::Free(void* data) {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  {
    std::unique_ptr<shm::Allocation> freed;  // Unmapped after the lock is released.
    const Engine::Lock lock(engine());
    const shm::Allocation* allocation = local_->arena.StartingAt(data);
    if (allocation != nullptr || device_ == nullptr) {
      FUSECOMM_RETURN_IF_ERROR(
          CheckFreeable(data, allocation == nullptr ? 0 : allocation->bytes()));
      freed = local_->arena.Remove(data);
      return absl::OkStatus();
    }
  }
  return FreeOnDevice(data);
}

void Communicator::Fail(const absl::Status& failure) {
  const Engine::Lock lock(engine());
  queue_->health().Fail(failure);
  queue_->Progress();
}

void Communicator::Abort(std::string_view reason) {
  Fail(Error(absl::StatusCode::kAborted, "rank ", rank_, " aborted the communicator",
             reason.empty() ? "" : ": ", reason));
}

absl::StatusOr<std::unique_ptr<OutOfBandChannel>> Communicator::TakeOutOfBandChannel() {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  const bool one_host = topology().host_count() == 1;
  if (settings_.is_group && !one_host)
    return Unsupported(
        "a group that spans hosts cannot shrink; shrink its parent, and create the group again");
  if (std::exchange(channel_taken_, true))
    return Invalid("the communicator has been shrunk already");
  Abort("it is shrinking");
  engine().WaitUntil([this] { return queue_->has_left(); });
  if (one_host) return shm::MakeOutOfBandChannel(*local_);
  return std::move(channel_);
}

absl::Status Communicator::Close() {
  if (!std::exchange(open_, false)) return absl::OkStatus();
  {
    const Engine::Lock admit_arrivals(engine());
  }
  absl::Status result;
  if (!engine().WaitUntil([this] { return queue_->pending() == 0; },
                          Now() + kTimeToFinishOnClose)) {
    const std::string reason =
        absl::StrCat("it was destroyed with ", queue_->pending(), " requests pending");
    Abort(reason);
    result = Error(absl::StatusCode::kAborted, "the communicator is aborted: ", reason);
  }
  {
    const Engine::Lock lock(engine());
    queue_->Close();
  }
  engine().WaitUntil([this] { return queue_->has_left(); });
  const Engine::Lock lock(engine());
  engine().Detach(*queue_);
  if (settings_.tracer != nullptr && !settings_.is_group) settings_.tracer->Flush();
  return result;
}

absl::Status DrainRequests(std::span<const RequestPtr> requests,
                           std::initializer_list<Communicator*> comms) {
  const Time deadline = Now() + kTimeToFinishOnClose;
  const bool finished = std::ranges::all_of(requests, [deadline](const RequestPtr& request) {
    return request == nullptr || request->WaitUntil(deadline);
  });
  if (finished) return absl::OkStatus();
  for (Communicator* comm : comms)
    comm->Abort("something was destroyed while its requests were pending");
  return WaitAll(requests);
}

}  // namespace fusecomm
