#include "comm/communicator.h"

#include "absl/container/inlined_vector.h"
#include "comm/backend/comparison.h"
#include "comm/core/text.h"
#include "comm/queue/stream_launch.h"

namespace fusecomm {
namespace {

// From this size on, waking the progress thread costs little beside the work itself.
constexpr size_t kLargeBytes = 64 * kKiB;

[[gnu::noinline]] absl::Status WaitFor(const absl::StatusOr<RequestPtr>& started, void* stream) {
  FUSECOMM_RETURN_IF_ERROR(started.status());
  // What is captured in a graph has finished at once, and only the stream can wait for it.
  return (*started)->finished() ? (*started)->OrderStream(stream) : (*started)->Wait();
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Runtime> runtime, int rank, int size, Settings settings)
    : ControlGroup(rank, size),
      runtime_(std::move(runtime)),
      settings_(std::move(settings)),
      monitor_(engine(), size, settings_.timeout, {rank, settings_.log}, settings_.tracer),
      dispatcher_(engine(), monitor_, rank, size) {}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Create(std::shared_ptr<Runtime> runtime,
                                                                   Bootstrap& bootstrap,
                                                                   const Settings& settings) {
  FUSECOMM_RETURN_IF_ERROR(sharp::CheckCompatible(settings.sharp, settings.reproducible));
  std::shared_ptr<Communicator> comm(
      new Communicator(std::move(runtime), bootstrap.rank(), bootstrap.size(), settings));
  FUSECOMM_ASSIGN_OR_RETURN(
      comm->backends_,
      Backends::Create(*comm->runtime_, bootstrap, comm->settings_, comm->dispatcher_, *comm));
  comm->engine().Attach(comm->dispatcher_);
  comm->open_ = true;
  if (settings.progress_thread) comm->engine().AllowProgressThread();
  if (settings.urgent_lane) FUSECOMM_RETURN_IF_ERROR(comm->OpenUrgentLane(bootstrap));
  // Across hosts, even a rank that computes must accept connections and pass failures on.
  const int hosts = comm->topology().host_count();
  if (settings.progress_thread && hosts > 1) comm->engine().EnableProgressThread();
  comm->monitor_.log(LogLevel::kInfo, "joined ", comm->size(), " ranks on ", hosts, " hosts over ",
                     comm->BackendFor(MemoryKind::kHost).name());

  FUSECOMM_RETURN_IF_ERROR(comm->backends_->RequestSharp(settings.sharp, settings.sharp_use));
  const sharp::Verdict verdict = comm->backends_->sharp().verdict;
  if (settings.sharp != sharp::Mode::kOff && !verdict.reason.empty()) {
    comm->monitor_.log(LogLevel::kWarning,
                       verdict.state == sharp::State::kActive ? "SHARP: " : "SHARP is not active: ",
                       verdict.reason);
  }
  return comm;
}

absl::Status Communicator::OpenUrgentLane(Bootstrap& bootstrap) {
  Settings settings = settings_;
  settings.urgent_lane = false;
  settings.is_group = true;
  settings.sharp = sharp::Mode::kOff;
  FUSECOMM_ASSIGN_OR_RETURN(urgent_lane_, Create(runtime_, bootstrap, settings));
  const Engine::Lock lock(engine());
  dispatcher_.ShareFailuresWith(urgent_lane_->dispatcher_);
  return absl::OkStatus();
}

absl::StatusOr<Communicator*> Communicator::UrgentLane(MemoryKind kind) const {
  if (urgent_lane_ == nullptr)
    return Invalid("an urgent call needs a communicator with the option urgent_lane");
  if (BackendFor(kind).on_stream()) return Invalid("the urgent lane is for host memory");
  return urgent_lane_.get();
}

absl::StatusOr<Memory*> Communicator::Open(MemoryKind kind, int ordinal) {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  FUSECOMM_RETURN_IF_ERROR(AllocatorFor(kind).Open(ordinal));
  return AllocatorFor(kind).memory();
}

absl::Status Communicator::CheckProcess() const {
  if (!inherited()) return absl::OkStatus();
  return Invalid("this process is a fork; the communicator belongs to its parent");
}

absl::Status Communicator::Check(const Call& call) const {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  const absl::Status status = Validate(call, rank(), size());
  return status.ok() ? status : WithContext(Name(call.collective), status);
}

absl::Status Communicator::Check(std::span<const Message> messages) const {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  for (const Message& message : messages) {
    absl::Status status = ValidateBuffer("the buffer", message.data, message.count, message.dtype);
    if (message.peer >= size() || message.peer < (message.is_send ? 0 : kAnySource)) {
      status = Invalid("the peer is not a rank from 0 to ", size() - 1);
    }
    if (!status.ok()) return WithContext(Describe(message), status);
  }
  return absl::OkStatus();
}

// A small call is mostly calls of short functions. So the blocking paths are flattened, up to the
// functions that only slow calls reach.
[[gnu::flatten]] absl::Status Communicator::Run(const Call& call, const CallOptions& options) {
  if (BackendFor(options.location.memory).on_stream()) [[unlikely]]
    return WaitFor(Start(call, options), options.location.stream);
  FUSECOMM_RETURN_IF_ERROR(Check(call));
  Operation operation;
  operation.call = &call;
  operation.options = &options;
  engine().Run(dispatcher_, operation);
  return operation.status();
}

[[gnu::flatten]] absl::Status Communicator::Run(std::span<const Message> messages,
                                                const CallOptions& options) {
  if (BackendFor(options.location.memory).on_stream()) [[unlikely]]
    return WaitFor(Start(messages, options), options.location.stream);
  FUSECOMM_RETURN_IF_ERROR(Check(messages));
  absl::InlinedVector<Operation::Transfer, 2> transfers;
  Operation operation;
  for (const Message& message : messages) transfers.emplace_back(message);
  operation.transfers = transfers;
  operation.options = &options;
  engine().Run(dispatcher_, operation);
  return operation.status();
}

bool Communicator::ShouldCompare(const Operation& operation) const {
  if (BackendFor(operation.options->location.memory).parts().channel != nullptr) return false;
  if (operation.call == nullptr) return !operation.transfers.empty();
  return size() > 1 && (settings_.compare_gpu_calls || operation.options->always_compare);
}

absl::StatusOr<RequestPtr> Communicator::Launch(std::shared_ptr<OwningOperation> operation,
                                                bool is_large) {
  StreamLauncher* const launcher = BackendFor(operation->options->location.memory).parts().launcher;
  if (ShouldCompare(*operation))
    operation->comparison = std::make_unique<Comparison>(*operation, rank());
  if (launcher != nullptr) FUSECOMM_RETURN_IF_ERROR(launcher->Prepare(*operation));
  if (settings_.progress_thread) engine().EnableProgressThread();
  if (launcher == nullptr) {
    engine().Start(dispatcher_, operation, is_large);
    return operation;
  }
  const absl::Status status = LaunchOnStream(engine(), dispatcher_, *launcher, operation, rank());
  if (!status.ok()) return Fail(status);
  return operation;
}

[[gnu::noinline]] absl::StatusOr<RequestPtr> Communicator::Start(const Call& call,
                                                                 const CallOptions& options) {
  FUSECOMM_RETURN_IF_ERROR(Check(call));
  if (Reduces(call.collective) && BackendFor(options.location.memory).on_stream())
    FUSECOMM_RETURN_IF_ERROR(RequireArithmetic(call.dtype, "on a GPU"));
  return Launch(std::make_shared<OwningOperation>(call, options),
                call.bytes() >= kLargeBytes || !call.counts.empty());
}

[[gnu::noinline]] absl::StatusOr<RequestPtr> Communicator::Start(std::span<const Message> messages,
                                                                 const CallOptions& options) {
  FUSECOMM_RETURN_IF_ERROR(Check(messages));

  const bool is_large = std::ranges::any_of(
      messages, [](const Message& message) { return message.bytes() > kEagerMessageBytes; });
  return Launch(std::make_shared<OwningOperation>(messages, options), is_large);
}

absl::StatusOr<std::byte*> Communicator::Allocate(size_t bytes, MemoryKind kind) {
  if (bytes > kMaxBufferBytes) {
    return Invalid("alloc: ", FormatBytes(bytes), " is over the limit of 2^48 bytes");
  }
  FUSECOMM_RETURN_IF_ERROR(
      Run(Call{.collective = Collective::kAlloc, .count = bytes, .label = Name(kind)}));
  FUSECOMM_RETURN_IF_ERROR(Open(kind).status());
  absl::StatusOr<std::unique_ptr<Allocation>> allocation =
      AllocatorFor(kind).Allocate(*this, bytes);
  FUSECOMM_RETURN_IF_ERROR(WithContext("alloc", allocation.status()));
  std::byte* const data = (*allocation)->memory.data();
  const Engine::Lock lock(engine());
  AllocatorFor(kind).allocations()[data] = *std::move(allocation);
  return data;
}

absl::Status Communicator::Free(void* data) {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  for (;; engine().WaitUntil([] { return false; }, Now() + std::chrono::milliseconds(1))) {
    Allocations::node_type freed;  // It goes after the lock is released.
    const Engine::Lock lock(engine());
    const auto owns = [data](const auto& queue) {
      return queue->backend().parts().allocator->allocations().contains(data);
    };
    const auto* const queue = std::ranges::find_if(dispatcher_.queues(), owns);
    if (queue == dispatcher_.queues().end())
      return Invalid("free: this communicator did not allocate that address");
    const Backend& backend = (*queue)->backend();
    Allocations& allocations = backend.parts().allocator->allocations();
    const std::span<const std::byte> memory = allocations[data]->memory;
    if (!dispatcher_.Uses(memory) &&
        (urgent_lane_ == nullptr || !urgent_lane_->dispatcher_.Uses(memory))) {
      freed = allocations.extract(data);
      return absl::OkStatus();
    }
    // A caller who only makes streams wait cannot know when the work ends.
    if (!backend.on_stream())
      return Invalid("free: a pending request still uses that memory; wait for it first");
  }
}

uint64_t Communicator::network_bytes() const {
  const Engine::Lock lock(engine());
  const OtherHosts* const hosts = BackendFor(MemoryKind::kHost).parts().other_hosts;
  return hosts != nullptr ? hosts->sent_bytes() : 0;
}

absl::Status Communicator::health() {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  const Engine::Lock lock(engine());
  return dispatcher_.health().status();
}

absl::Status Communicator::Fail(const absl::Status& failure) {
  const Engine::Lock lock(engine());
  dispatcher_.FailAtOnce(failure);
  return failure;
}

void Communicator::Abort(std::string_view reason) {
  Fail(Error(absl::StatusCode::kAborted, "rank ", rank(), " aborted the communicator",
             reason.empty() ? "" : ": ", reason))
      .IgnoreError();
}

void Communicator::AbortWithGroups(std::string_view reason) {
  const auto abort = [reason](Communicator& comm) {
    comm.monitor_.expects_abort = true;
    comm.Abort(reason);
  };
  abort(*this);
  for (const std::weak_ptr<Communicator>& each : descendants.All()) {
    if (const std::shared_ptr<Communicator> group = each.lock(); group != nullptr && group->open_) {
      abort(*group);
      AddDependent(group);
    }
  }
}

void Communicator::AddDependent(const std::shared_ptr<Communicator>& group) {
  std::erase_if(dependents_,
                [](const std::weak_ptr<Communicator>& each) { return each.expired(); });
  dependents_.push_back(group);
}

std::vector<std::shared_ptr<Communicator>> Communicator::dependents() const {
  std::vector<std::shared_ptr<Communicator>> groups;
  for (const std::weak_ptr<Communicator>& each : dependents_) {
    if (std::shared_ptr<Communicator> group = each.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

absl::Status Communicator::Close(Time latest) {
  if (!std::exchange(open_, false)) return absl::OkStatus();
  absl::Status result = urgent_lane_ != nullptr ? urgent_lane_->Close(latest) : absl::OkStatus();
  bool has_work = false;
  {
    const Engine::Lock lock(engine());
    has_work = dispatcher_.health().ok() && dispatcher_.pending() > 0;
    if (has_work) dispatcher_.BeginClosing();
  }
  engine().WaitUntil([this] { return dispatcher_.pending_on_streams() == 0; });
  if (!engine().WaitUntil([this] { return dispatcher_.pending() == 0; }, latest))
    Abort(absl::StrCat("it was destroyed with ", dispatcher_.pending(), " requests pending"));
  if (has_work) result.Update(health());
  {
    const Engine::Lock lock(engine());
    dispatcher_.Close();
  }
  engine().WaitUntil([this] { return dispatcher_.has_left(); });
  engine().Detach(dispatcher_);
  if (settings_.tracer != nullptr && !settings_.is_group) settings_.tracer->Flush();
  return result;
}

absl::Status DrainRequests(std::span<const RequestPtr> requests) {
  std::vector<RequestPtr> pending;
  std::ranges::copy_if(requests, std::back_inserter(pending), [](const RequestPtr& request) {
    return request != nullptr && !request->finished();
  });
  WaitAll(requests).IgnoreError();  // For their callbacks too.
  return WaitAll(pending);
}

}  // namespace fusecomm
