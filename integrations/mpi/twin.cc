#include "integrations/mpi/twin.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

namespace fusecomm::mpi {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr size_t kLargestFusedBytes = 4 << 10;
// After so many, a program whose sizes keep changing no longer pays for comparing datatypes.
constexpr int kMostElementComparisons = 1024;
// How long a rank that may return early waits for the others first, to hear of a mismatch.
constexpr milliseconds kPatienceForNewCall(50);
constexpr microseconds kPatienceForRepeat(100);

}  // namespace

Twin::Twin(fusecomm_comm* comm, std::vector<int> members, const Settings& settings, Traits traits)
    : settings_(settings),
      traits_(traits),
      members_(std::move(members)),
      comm_(comm),
      pairwise_counts_(comm_.size()),
      queue_(comm_),
      tuner_(settings, queue_, meetings_),
      watchdog_(comm_, log_) {}

// Where the order of summation changes the result, timing must not choose the route: a program
// would get other bits from run to run.
Twin::Freedom Twin::FreedomOf(const Signature& reduction) const {
  if (settings_.route == RouteSetting::kMpi) return Freedom::kOnlyMpi;
  if (reduction.bytes == 0) return Freedom::kEither;
  if (!ReductionOf(reduction.element, reduction.op)) return Freedom::kOnlyMpi;
  const bool is_complex = reduction.element.family == Family::kComplex;
  const bool rounds = (is_complex || reduction.element.family == Family::kFloat) &&
                      (reduction.op == Op::kSum || reduction.op == Op::kProd);
  const bool depends_on_order = rounds && (size() > 2 || (is_complex && reduction.op == Op::kProd));
  if (!depends_on_order || settings_.route != RouteSetting::kAuto) return Freedom::kEither;
  return traits_.is_on_shared_memory && reduction.collective != Collective::kReduce
             ? Freedom::kOnlyFusecomm
             : Freedom::kOnlyMpi;
}

// No rank knows the size of such a call, so the tuner gets that of an earlier one.
uint64_t Twin::AgreedBytes(Collective pairwise) {
  Forecast& forecast = forecasts_[static_cast<size_t>(pairwise)];
  if (forecast.next != nullptr && meetings_ > forecast.meetings_when_started) {
    queue_.WaitFor(*forecast.next);
    forecast.bytes = std::exchange(forecast.next, nullptr)->largest_part();
  }
  return forecast.bytes;
}

bool Twin::ReturnsEarly(const Call& call, const Signature& signature) const {
  const Collective collective = call.collective;
  if (collective == Collective::kBarrier || collective == Collective::kAlltoallv) return false;
  if (signature.bytes == 0 && !HasPairwiseCounts(collective)) return true;
  const bool is_root = rank() == call.root;
  if (collective == Collective::kScatterv && !is_root)
    return call.recv.count * BytesOf(call.recv.type) == 0;
  if (is_root ? !ComesFromRoot(collective) : !GoesToRoot(collective)) return false;
  const int64_t unit = BytesOf(call.send.type);
  for (int part = 0; part < call.send.parts; ++part) {
    if (static_cast<size_t>(call.send.CountOf(part) * unit) > kLargestEagerBytes) return false;
  }
  return true;
}

// The signature has the size of only one of this rank's two buffers.
void Twin::CheckOwnParts(const Call& call) {
  if (Reduces(call.collective) || call.send.parts == 0 || call.recv.parts == 0) return;
  const int64_t sent = call.send.CountOf(rank()) * BytesOf(call.send.type);
  const int64_t expected = call.recv.CountOf(rank()) * BytesOf(call.recv.type);
  if (sent == expected && sent >= 0) return;
  comm_.Fail(FUSECOMM_MISMATCH, std::string("the counts of ") + Name(call.collective) +
                                    " disagree: rank " + std::to_string(rank()) + " sends " +
                                    std::to_string(sent) + " bytes to itself, but expects " +
                                    std::to_string(expected));
}

void Twin::WriteLabel(const Signature& signature, bool describes, Label& label) {
  if (describes) label << Describe(signature).c_str();
  if (uncompared_ == 0) return;
  (label << (label.empty() ? "after " : ", after ") << uncompared_ << " calls in the MPI ")
      .AppendHash(log_.digest());
  uncompared_ = 0;
}

void Twin::RunBlocking(const Call& call, const Signature& signature, bool moves_data) {
  if (!is_idle()) WaitUntilIdle();
  Transfer transfer(call, signature, rank(),
                    moves_data ? Transfer::Mode::kBlocking : Transfer::Mode::kCompare);
  WriteLabel(signature, !moves_data, transfer.label);
  const WaitHook hook;
  if (comm_.Check(transfer.Start(comm_.get(), nullptr))) transfer.Deliver();
}

bool Twin::RunOnFusecomm(const Call& call, const Signature& signature, bool moves_data,
                         bool is_repeat) try {
  const Collective collective = call.collective;
  CheckOwnParts(call);
  if (has_failed()) return false;
  log_.set_place(Place::kInFusecomm);
  const bool others_are_late = !is_idle();
  if (HasPairwiseCounts(collective)) {
    Forecast& forecast = forecasts_[static_cast<size_t>(collective)];
    forecast.next = pairwise_counts_.Compare(signature);
    forecast.meetings_when_started = meetings_;
    queue_.Push(forecast.next);
    if (collective == Collective::kAlltoallv) ++meetings_;
  }

  const bool returns_early = ReturnsEarly(call, signature);
  if (returns_early) {
    auto transfer = std::make_shared<Transfer>(
        call, signature, rank(),
        moves_data ? Transfer::Mode::kEarlyReturn : Transfer::Mode::kCompare);
    WriteLabel(signature, !moves_data, transfer->label);
    queue_.Push(std::move(transfer));
  } else {
    RunBlocking(call, signature, moves_data);
  }
  if (!is_repeat && !Reduces(collective) && signature.bytes > 0 &&
      element_comparisons_ < kMostElementComparisons) {
    ++element_comparisons_;
    queue_.Push(CompareElements(call, signature, size()));
  }

  if (!returns_early) {
    if (!is_idle()) WaitUntilIdle();
  } else if (others_are_late) {
    Queue::ProgressAll();
    queue_.WaitForSize(2 * kMostCallsAhead);  // A call is up to two operations.
  } else {
    queue_.WaitForSize(
        0, Queue::Clock::now() + (is_repeat ? kPatienceForRepeat : kPatienceForNewCall));
  }
  log_.set_place(Place::kReturned);
  return !has_failed();
} catch (const std::bad_alloc&) {
  comm_.Fail(FUSECOMM_OUT_OF_RESOURCES, "there is no memory for a packed copy of a buffer");
  return false;
}

Twin::Started Twin::Start(const Call& call) {
  Signature signature;
  if (!Sign(call, size(), signature)) return {.needs_mpi = true};
  const bool is_repeat = log_.Add(signature);
  const Freedom freedom = FreedomOf(signature);
  const bool is_ours = freedom == Freedom::kOnlyFusecomm ||
                       (freedom == Freedom::kEither && traits_.takes_non_blocking);
  const bool may_skip = !is_ours && settings_.compare != CompareSetting::kFirst;
  if (may_skip) may_skip_non_blocking_.store(true, std::memory_order_relaxed);
  const Route route = is_ours                                  ? Route::kFusecomm
                      : may_skip && is_repeat && !has_failed() ? Route::kMpiUncompared
                                                               : Route::kMpi;
  ++counters_.calls[static_cast<size_t>(call.collective)][static_cast<size_t>(route)];
  log_.set_place(route == Route::kMpiUncompared ? Place::kRequestOfMpi : Place::kReturned);
  if (route == Route::kMpiUncompared) {
    ++uncompared_;
    return {.needs_mpi = true};
  }

  auto transfer = std::make_shared<Transfer>(
      call, signature, rank(), is_ours ? Transfer::Mode::kNonBlocking : Transfer::Mode::kCompare);
  if (is_ours) transfer->label << Name(call.collective);
  WriteLabel(signature, !is_ours, transfer->label);
  if (is_ours && signature.bytes > 0 && signature.bytes <= kLargestFusedBytes &&
      call.send.base != nullptr && call.recv.base != nullptr) {
    transfer->fusable = transfer->AsFusable(log_.digest());
  }
  queue_.Push(transfer);
  return {.needs_mpi = !is_ours && !has_failed(), .transfer = std::move(transfer)};
}

void Twin::End() {
  const Signature signature{.collective = Collective::kEnd};
  log_.Add(signature);
  log_.set_place(Place::kReturned);
  if (pairwise_counts_.has_uncompared()) queue_.Push(pairwise_counts_.Compare(signature));
  auto transfer = std::make_shared<Transfer>(Call{Collective::kEnd}, signature, rank(),
                                             Transfer::Mode::kCompare);
  WriteLabel(signature, true, transfer->label);
  queue_.Push(std::move(transfer));
}

std::string Twin::DescribeFailure() const {
  constexpr uint64_t kLastCalls = 3;
  std::string text = "fusecomm: " + comm_.message() + "\n  This is rank " + std::to_string(rank());
  if (handle_ != pmpi.world) {
    text += " of a communicator of " + std::to_string(size()) + ", and rank " +
            std::to_string(pmpi.world_rank);
  }
  text += " of MPI_COMM_WORLD. Its last calls:";
  const uint64_t last = log_.count();
  for (uint64_t number = last - std::min(last, kLastCalls) + 1; number <= last; ++number) {
    if (const std::optional<CallLog::Record> record = log_.Find(number))
      text += "\n    " + std::to_string(number) + ": " + Describe(record->signature).c_str();
  }
  return text + "\n";
}

int Twin::Raise() {
  constexpr size_t kLongestErrorString = 255;  // Open MPI's.
  log_.set_place(Place::kReturned);
  if (error_code_ == 0) {
    // Launchers often lose what a fatal error handler prints.
    std::fputs(DescribeFailure().c_str(), stderr);
    // The launcher is about to end the job, and knows better how the rank died.
    if (comm_.status() == FUSECOMM_PEER_LOST) std::this_thread::sleep_for(std::chrono::seconds(1));
    int error_class = 0;
    int code = 0;
    pmpi.Add_error_class(&error_class);
    pmpi.Add_error_code(error_class, &code);
    pmpi.Add_error_string(code,
                          ("fusecomm: " + comm_.message()).substr(0, kLongestErrorString).c_str());
    error_code_ = code;
  }
  const Handle comm = handle_;
  pmpi.Comm_call_errhandler(comm != 0 ? comm : pmpi.world, error_code_);
  return error_code_;
}

void Twin::Watch() {
  watchdog_.Tick(!is_idle(), tuner_.may_skip() || may_skip_non_blocking_);
  if (!watchdog_.IsStuckInMpi()) return;
  std::fputs(
      (DescribeFailure() + "  The MPI does not return from that call, so the job ends.\n").c_str(),
      stderr);
  _exit(EXIT_FAILURE);
}

void Twin::AddTo(Counters& counters) const {
  for (size_t collective = 0; collective < kCollectives; ++collective) {
    for (size_t route = 0; route < kRoutes; ++route)
      counters.calls[collective][route] += counters_.calls[collective][route];
  }
  counters.fused_calls += queue_.fused_calls();
  counters.fused_all_reduces += queue_.fused_all_reduces();
}

}  // namespace fusecomm::mpi
