#include "integrations/mpi/twin.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

namespace fusecomm::mpi {
namespace {

constexpr size_t kLargestFusedBytes = 4 << 10;
// After so many, a program whose sizes keep changing no longer pays for comparing datatypes.
constexpr int kMostElementComparisons = 1024;
constexpr std::chrono::microseconds kShortPatience(100);

}  // namespace

Twin::Twin(const Connection& connection, std::vector<int> members, const Settings& settings)
    : settings_(settings),
      is_on_shared_memory_(connection.is_on_shared_memory),
      takes_non_blocking_calls_(connection.suits_non_blocking_calls ||
                                settings.route == RouteSetting::kFusecomm),
      members_(std::move(members)),
      comm_(connection.comm),
      pairwise_counts_(comm_.size()),
      queue_(comm_),
      tuner_(settings, queue_, meetings_),
      watchdog_(comm_, log_) {}

// Where the order of summation changes the result, timing must not choose the route: a program
// would get other bits from run to run.
Twin::Freedom Twin::FreedomOf(const Signature& signature) const {
  if (settings_.route == RouteSetting::kMpi) return Freedom::kOnlyMpi;
  if (signature.op == Op::kNone) return Freedom::kEither;
  if (!ReductionOf(signature.element, signature.op)) return Freedom::kOnlyMpi;
  const bool is_complex = signature.element.family == Family::kComplex;
  const bool rounds = (is_complex || signature.element.family == Family::kFloat) &&
                      (signature.op == Op::kSum || signature.op == Op::kProd);
  const bool depends_on_order = rounds && (size() > 2 || (is_complex && signature.op == Op::kProd));
  if (!depends_on_order || settings_.route != RouteSetting::kAuto) return Freedom::kEither;
  return is_on_shared_memory_ && signature.collective != Collective::kReduce
             ? Freedom::kOnlyFusecomm
             : Freedom::kOnlyMpi;
}

int Twin::Run(const Call& call, const std::function<int()>& in_mpi) {
  const Collective collective = call.collective;
  const bool is_pairwise = HasPairwiseCounts(collective);
  Signature signature;
  if (!Sign(call, size(), signature) || (is_pairwise && !pairwise_counts_.Add(call)))
    return in_mpi();
  Seen& seen = seen_[signature.Hash() % seen_.size()];
  const bool is_repeat = seen.hash == signature.Hash();
  seen = {signature.Hash()};

  if (const auto reduction = ReductionOf(signature.element, signature.op))
    seen.reduction = *reduction;

  Tuner::Choice choice{Route::kFusecomm};
  if (const Freedom freedom = FreedomOf(signature); freedom == Freedom::kOnlyFusecomm) {
    always_on_fusecomm_.calls_left = UINT32_MAX;
    seen.its = &always_on_fusecomm_;
  } else {
    const bool allows_fusecomm = freedom == Freedom::kEither;
    seen.its = &tuner_.ClassOf(collective, is_pairwise ? AgreedBytes(collective) : signature.bytes,
                               allows_fusecomm);
    choice = tuner_.Choose(*seen.its, collective, allows_fusecomm);
  }
  Route route = choice.route;
  const bool must_compare =
      !is_repeat || has_failed() || (is_pairwise && pairwise_counts_.is_due());
  if (route == Route::kMpiUncompared && must_compare) route = Route::kMpi;
  if (is_pairwise && route != Route::kMpiUncompared) seen.its = nullptr;
  Note(signature, route);

  const Queue::Clock::time_point start =
      choice.times != nullptr ? Queue::Clock::now() : Queue::Clock::time_point();
  if (route != Route::kMpiUncompared &&
      !RunOnFusecomm(call, signature, route == Route::kFusecomm, is_repeat)) {
    return Raise();
  }
  const int code = route == Route::kFusecomm ? 0 : RunInMpi(in_mpi);
  if (choice.times != nullptr) choice.times->push_back((Queue::Clock::now() - start).count() + 1);
  return code;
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
  return call.send.LargestPartBytes() <= kLargestEagerBytes;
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
  if (uncompared_ < (describes ? 1 : kUncomparedCallsForDigest)) return;
  (label << (label.empty() ? "after " : ", after ") << uncompared_ << " calls in the MPI ")
      .AppendHash(log_.digest());
  uncompared_ = 0;
}

int Twin::AllReduce(const void* in, void* out, size_t count, Reduction reduction) {
  log_.set_place(Place::kInFusecomm);
  {
    const WaitHook hook;
    comm_.Check(fusecomm_all_reduce(comm_.get(), in, out, count, reduction.dtype, reduction.op,
                                    nullptr, nullptr));
  }
  log_.set_place(Place::kReturned);
  return has_failed() ? Raise() : 0;
}

void Twin::RunBlocking(const Call& call, const Signature& signature, bool moves_data) {
  if (!is_idle()) WaitUntilIdle();
  Transfer transfer(call, signature, rank(),
                    moves_data ? Transfer::Mode::kBlocking : Transfer::Mode::kCompare);
  WriteLabel(signature, !moves_data, transfer.label);
  const WaitHook hook;
  if (comm_.Check(transfer.Start(comm_.get(), nullptr))) transfer.Deliver();
}

// A rank that may return early gives the others a moment, so that it hears of a mismatch in the
// call itself. It waits longer for a new signature, unless that keeps being in vain.
void Twin::WaitBriefly(bool is_repeat) {
  const auto patience = is_repeat ? kShortPatience : kShortPatience + long_patience_;
  queue_.WaitForSize(0, Queue::Clock::now() + patience);
  if (!is_repeat && !is_idle()) long_patience_ /= 2;
  queue_.WaitForSize(2 * kMostCallsAhead);  // A call is up to two operations.
}

bool Twin::RunOnFusecomm(const Call& call, const Signature& signature, bool moves_data,
                         bool is_repeat) try {
  const Collective collective = call.collective;
  CheckOwnParts(call);
  if (has_failed()) return false;
  log_.set_place(Place::kInFusecomm);
  if (HasPairwiseCounts(collective)) {
    Forecast& forecast = forecasts_[static_cast<size_t>(collective)];
    forecast.next = pairwise_counts_.Compare(call, signature);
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

  if (returns_early) {
    WaitBriefly(is_repeat);
  } else if (!is_idle()) {
    WaitUntilIdle();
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
  const uint64_t hash = signature.Hash();
  const bool is_repeat = std::exchange(seen_[hash % seen_.size()], {hash}).hash == hash;
  const Freedom freedom = FreedomOf(signature);
  const bool is_ours = freedom == Freedom::kOnlyFusecomm ||
                       (freedom == Freedom::kEither && takes_non_blocking_calls_);
  const bool may_skip = !is_ours && settings_.compare != CompareSetting::kFirst;
  if (may_skip) may_skip_non_blocking_.store(true, std::memory_order_relaxed);
  const Route route = is_ours                                  ? Route::kFusecomm
                      : may_skip && is_repeat && !has_failed() ? Route::kMpiUncompared
                                                               : Route::kMpi;
  Note(signature, route);
  log_.set_place(route == Route::kMpiUncompared ? Place::kRequestOfMpi : Place::kReturned);
  if (route == Route::kMpiUncompared) return {.needs_mpi = true};

  auto transfer = std::make_shared<Transfer>(
      call, signature, rank(), is_ours ? Transfer::Mode::kNonBlocking : Transfer::Mode::kCompare);
  WriteLabel(signature, !is_ours || !is_repeat, transfer->label);
  if (is_ours && signature.bytes <= kLargestFusedBytes) transfer->AllowFusion(log_.digest());
  queue_.Push(transfer);
  return {.needs_mpi = !is_ours && !has_failed(), .transfer = std::move(transfer)};
}

void Twin::End() {
  const Call call{Collective::kEnd};
  const Signature signature{.collective = Collective::kEnd};
  log_.Add(signature);
  log_.set_place(Place::kReturned);
  if (pairwise_counts_.has_uncompared()) queue_.Push(pairwise_counts_.Compare(call, signature));
  auto transfer = std::make_shared<Transfer>(call, signature, rank(), Transfer::Mode::kCompare);
  WriteLabel(signature, true, transfer->label);
  queue_.Push(std::move(transfer));
}

// Without the library's own list of last calls, some of which the program has never made.
std::string Twin::Cause() const {
  return "fusecomm: " + comm_.message().substr(0, comm_.message().find(". The last collectives"));
}

std::string Twin::DescribeFailure() const {
  constexpr uint64_t kLastCalls = 3;
  std::string text = Cause() + "\n  This is rank " + std::to_string(rank());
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
    pmpi.Add_error_string(code, Cause().substr(0, kLongestErrorString).c_str());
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
