#include "comm/communicator.h"

#include <array>

#include "comm/assembly.h"
#include "comm/consensus.h"
#include "comm/core/text.h"
#include "comm/kernels/copy_list.h"
#include "comm/kernels/reduce.h"

namespace fusecomm {
namespace {

constexpr std::chrono::seconds kTimeToFinishOnClose(1);
// From this size on, waking the progress thread costs little beside the work itself.
constexpr size_t kUrgentBytes = 64 * kKiB;

// Holds copies of the arguments, since the caller's do not outlive the call that starts it.
struct OwningOperation : Operation {
  OwningOperation(const Call& original, CallOptions call_options)
      : own_options(std::move(call_options)),
        own_call(original),
        counts(original.counts.begin(), original.counts.end()),
        recv_counts(original.recv_counts.begin(), original.recv_counts.end()),
        label(original.label) {
    own_call.counts = counts;
    own_call.recv_counts = recv_counts;
    own_call.label = label;
    call = &own_call;
    options = &own_options;
  }
  OwningOperation(std::span<const Message> messages, CallOptions call_options)
      : own_options(std::move(call_options)) {
    own_transfers.reserve(messages.size());
    for (const Message& message : messages) own_transfers.push_back({message});
    transfers = own_transfers;
    options = &own_options;
  }

  CallOptions own_options;
  Call own_call;
  std::vector<size_t> counts;
  std::vector<size_t> recv_counts;
  std::string label;
  std::vector<Transfer> own_transfers;
};

}  // namespace

Communicator::Communicator(std::shared_ptr<Runtime> runtime, int rank, int size, Settings settings)
    : runtime_(std::move(runtime)),
      rank_(rank),
      size_(size),
      settings_(std::move(settings)),
      queue_(std::make_unique<HostQueue>(engine(), rank, size, settings_.timeout)) {}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Create(std::shared_ptr<Runtime> runtime,
                                                                   Bootstrap& bootstrap,
                                                                   const Settings& settings) {
  std::shared_ptr<Communicator> comm(
      new Communicator(std::move(runtime), bootstrap.rank(), bootstrap.size(), settings));
  FUSECOMM_ASSIGN_OR_RETURN(Assembly assembly,
                            Assemble(*comm->runtime_, bootstrap, settings, *comm->queue_));
  comm->topology_ = std::move(assembly.topology);
  comm->local_ = std::move(assembly.local);
  comm->queue_->Connect(std::move(assembly.backend));
  {
    const Engine::Lock lock(comm->engine());
    comm->engine().Attach(*comm->queue_);
  }
  comm->open_ = true;
  // Across hosts, even a rank that computes must accept connections and pass failures on.
  if (settings.progress_thread && comm->topology().host_count() > 1) {
    comm->engine().EnableProgressThread();
  }
  return comm;
}

Communicator::~Communicator() { Close().IgnoreError(); }

int Communicator::connections() const {
  const Engine::Lock lock(engine());
  return queue_->backend().connections();
}

absl::Status Communicator::CheckProcess() const {
  if (!inherited()) return absl::OkStatus();
  return Invalid("this process is a fork; the communicator belongs to its parent");
}

absl::Status Communicator::Check(const Call& call, const Site& /*site*/) const {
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
  FUSECOMM_RETURN_IF_ERROR(Check(call, options.site));
  Operation operation;
  operation.call = &call;
  operation.options = &options;
  engine().Run(*queue_, operation);
  return operation.status();
}

absl::Status Communicator::Run(std::span<const Message> messages, const CallOptions& options) {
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
  FUSECOMM_RETURN_IF_ERROR(Check(call, options.site));
  return Launch(std::make_shared<OwningOperation>(call, options),
                call.bytes() >= kUrgentBytes || !call.counts.empty());
}

absl::StatusOr<RequestPtr> Communicator::Start(std::span<const Message> messages,
                                               const CallOptions& options) {
  FUSECOMM_RETURN_IF_ERROR(Check(messages));
  const bool urgent = std::ranges::any_of(
      messages, [](const Message& message) { return message.bytes() > kEagerMessageBytes; });
  return Launch(std::make_shared<OwningOperation>(messages, options), urgent);
}

absl::StatusOr<std::byte*> Communicator::Allocate(size_t bytes, Memory /*memory*/) {
  if (bytes > kMaxBufferBytes) {
    return Invalid("alloc: ", FormatBytes(bytes), " is over the limit of 2^48 bytes");
  }
  FUSECOMM_RETURN_IF_ERROR(Run(Call{.collective = Collective::kAlloc, .count = bytes}));
  // All ranks see how much memory is free before any of them takes some.
  absl::StatusOr<std::unique_ptr<shm::Allocation>> allocation = local_->arena.Prepare(bytes);
  FUSECOMM_RETURN_IF_ERROR(WithContext("alloc", ShareStatus(*this, allocation.status())));
  FUSECOMM_RETURN_IF_ERROR(WithContext("alloc", ShareStatus(*this, (*allocation)->Reserve())));
  std::byte* const data = (*allocation)->data();
  const Engine::Lock lock(engine());
  local_->arena.Add(*std::move(allocation));
  return data;
}

absl::Status Communicator::Free(void* data) {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  std::unique_ptr<shm::Allocation> freed;  // Unmapped after the lock is released.
  const Engine::Lock lock(engine());
  const shm::Allocation* allocation = local_->arena.StartingAt(data);
  if (allocation == nullptr) return Invalid("free: this communicator did not allocate that address");
  if (queue_->Uses(allocation->data(), allocation->bytes())) {
    return Invalid("free: a pending request still uses that memory; wait for it first");
  }
  freed = local_->arena.Remove(data);
  return absl::OkStatus();
}

absl::Status Communicator::Apply(const CopyList& copies, const Site& /*site*/) {
  for (Task task = kernels::RunCopies(copies); task.Step();) {
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Communicator::SumOfSquares(std::span<const Elements> ranges, const Site& /*site*/) {
  double sum = 0;
  for (const Elements& range : ranges) sum += kernels::SumOfSquares(range);
  return sum;
}

absl::Status Communicator::Await(Request& request, const Site& /*site*/) { return request.Wait(); }

void Communicator::Abort(std::string_view reason) {
  const Engine::Lock lock(engine());
  queue_->health().Fail(Error(absl::StatusCode::kAborted, "rank ", rank_,
                              " aborted the communicator", reason.empty() ? "" : ": ", reason));
  queue_->Progress();
}

absl::Status Communicator::Close() {
  if (!std::exchange(open_, false)) return absl::OkStatus();
  { const Engine::Lock admit_arrivals(engine()); }
  absl::Status result;
  if (!engine().WaitUntil([this] { return queue_->pending() == 0; }, Now() + kTimeToFinishOnClose)) {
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
  return result;
}

absl::Status DrainRequests(std::span<const RequestPtr> requests, std::initializer_list<Communicator*> comms) {
  const Time deadline = Now() + kTimeToFinishOnClose;
  const bool finished = std::ranges::all_of(requests, [deadline](const RequestPtr& request) {
    return request == nullptr || request->WaitUntil(deadline);
  });
  if (finished) return absl::OkStatus();
  for (Communicator* comm : comms) comm->Abort("something was destroyed while its requests were pending");
  return WaitAll(requests);
}

}  // namespace fusecomm
