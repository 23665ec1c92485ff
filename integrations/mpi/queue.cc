#include "integrations/mpi/queue.h"

#include <algorithm>
#include <cstring>

#include "integrations/mpi/call.h"
#include "integrations/mpi/ticker.h"

namespace fusecomm::mpi {
namespace {

constexpr int kMostFusedCalls = 1024;
// Larger buckets leave the path of small calls, and cost more to copy than they save.
constexpr size_t kBucketBytes = 16 << 10;
constexpr int kLongestPause = 31;

struct Queues {
  std::mutex mutex;
  std::vector<Queue*> all;
  Ticker ticker{std::chrono::milliseconds(1), Queue::ProgressAll};
};

// Never destroyed, since a program may exit while the ticker runs.
Queues& queues = *new Queues;

}  // namespace

bool Backoff::Pause() {
  constexpr int kQuickTurns = 32;
  if (turns_ < kQuickTurns) {
    ++turns_;
    return false;
  }
  std::this_thread::yield();
  return true;
}

Queue::Queue(Communicator& comm) : comm_(comm) {
  const std::lock_guard lock(queues.mutex);
  queues.all.push_back(this);
}

Queue::~Queue() {
  const std::lock_guard lock(queues.mutex);
  std::erase(queues.all, this);
}

void Queue::StopTicker() { queues.ticker.Stop(); }

void Queue::Push(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(mutex_);
  const bool is_fusable = operation->fusable.has_value();
  waiting_.push_back(std::move(operation));
  ++size_;
  StartWaiting(/*may_ask=*/!is_fusable);
  if (waiting_.empty()) return;
  has_waiting_ = true;
  queues.ticker.Wake();
}

void Queue::WaitFor(const Operation& operation) {
  for (Backoff backoff; !operation.is_done();) {
    ProgressAll();
    if (backoff.Pause()) pmpi.Progress();
  }
}

void Queue::WaitForSize(size_t most, Clock::time_point deadline) {
  for (Backoff backoff; size() > most;) {
    ProgressAll();
    if (!backoff.Pause()) continue;
    if (Clock::now() >= deadline) return;
    pmpi.Progress();
  }
}

bool Queue::ProgressAll() {
  const std::unique_lock lock(queues.mutex, std::try_to_lock);
  if (!lock) return true;
  bool has_waiting = false;
  for (Queue* const queue : queues.all) {
    if (queue->size() > 0) queue->Progress();
    has_waiting |= queue->has_waiting_;
  }
  return has_waiting;
}

void Queue::Progress() {
  const std::lock_guard lock(mutex_);
  bool has_succeeded = false;
  StartWaiting(/*may_ask=*/true);
  while (question_ != nullptr && Test(question_, has_succeeded)) {
    if (has_succeeded) StartFused(started_by_all_);
    StartWaiting(/*may_ask=*/true);
  }
  if (waiting_.empty()) has_waiting_.store(false, std::memory_order_relaxed);

  for (; !flights_.empty() && Test(flights_.front().request, has_succeeded); flights_.pop_front()) {
    const Flight& flight = flights_.front();
    if (flight.alone != nullptr) Finish(*flight.alone, has_succeeded);
    const std::byte* part = flight.bucket.data();
    for (const std::shared_ptr<Operation>& operation : flight.fused) {
      if (has_succeeded) std::memcpy(operation->fusable->out, part, operation->fusable->bytes);
      part += operation->fusable->bytes;
      Finish(*operation, has_succeeded);
    }
  }
}

void Queue::StartWaiting(bool may_ask) {
  while (question_ == nullptr && !waiting_.empty()) {
    if (!waiting_.front()->fusable || comm_.has_failed()) {
      StartAlone();
    } else if (calls_until_question_ > 0) {
      --calls_until_question_;
      StartAlone();
    } else if (may_ask) {
      Ask();
    } else {
      return;
    }
  }
}

void Queue::StartAlone() {
  Flight& flight = flights_.emplace_back(Flight{.alone = std::move(waiting_.front())});
  waiting_.pop_front();
  comm_.Check(flight.alone->Start(comm_.get(), &flight.request));
}

void Queue::Ask() {
  const int most = std::min<size_t>(waiting_.size(), kMostFusedCalls);
  started_by_all_ = 0;
  while (started_by_all_ < most && waiting_[started_by_all_]->fusable) ++started_by_all_;
  const fusecomm_call_options options{.struct_size = sizeof(options),
                                      .label = "a small MPI_Iallreduce"};
  comm_.Check(fusecomm_all_reduce(comm_.get(), &started_by_all_, &started_by_all_, 1,
                                  FUSECOMM_INT32, FUSECOMM_MIN, &options, &question_));
}

void Queue::StartFused(size_t calls) {
  if (calls == 1) {
    calls_until_question_ = pause_;
    pause_ = std::min(2 * pause_ + 1, kLongestPause);
    return StartAlone();
  }
  pause_ = 0;
  Label label;
  (label << calls << " calls of MPI_Iallreduce, ").AppendHash(waiting_[calls - 1]->fusable->digest);
  const fusecomm_call_options options{.struct_size = sizeof(options), .label = label.c_str()};
  for (size_t first = 0; first < calls; ++first) {
    if (waiting_[first] == nullptr) continue;
    const Reduction reduction = waiting_[first]->fusable->reduction;
    Flight& flight = flights_.emplace_back();
    flight.bucket.reserve(kBucketBytes);
    flight.fused.reserve(calls - first);
    for (size_t next = first; next < calls; ++next) {
      if (waiting_[next] == nullptr || waiting_[next]->fusable->reduction != reduction) continue;
      const Operation::Fusable& call = *waiting_[next]->fusable;
      if (flight.bucket.size() + call.bytes > kBucketBytes) break;
      flight.bucket.insert(flight.bucket.end(), call.in, call.in + call.bytes);
      flight.fused.push_back(std::move(waiting_[next]));
    }
    const size_t count = flight.bucket.size() / fusecomm_dtype_bytes(reduction.dtype);
    comm_.Check(fusecomm_all_reduce(comm_.get(), flight.bucket.data(), flight.bucket.data(), count,
                                    reduction.dtype, reduction.op, &options, &flight.request));
    ++fused_all_reduces_;
  }
  waiting_.erase(waiting_.begin(), waiting_.begin() + calls);
  fused_calls_ += calls;
}

bool Queue::Test(fusecomm_request*& request, bool& has_succeeded) {
  has_succeeded = false;
  if (request == nullptr) return true;  // It was refused.
  int is_done = 0;
  has_succeeded = comm_.Check(fusecomm_test(request, &is_done));
  if (is_done != 0) fusecomm_request_release(std::exchange(request, nullptr));
  return is_done != 0;
}

void Queue::Finish(Operation& operation, bool has_succeeded) {
  if (has_succeeded) operation.Verify(comm_);
  // Pairs with is_done().
  operation.state_.store(has_succeeded ? Operation::State::kSucceeded : Operation::State::kFailed,
                         std::memory_order_release);
  --size_;
}

}  // namespace fusecomm::mpi
