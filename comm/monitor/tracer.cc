#include "comm/monitor/tracer.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "comm/core/numbers.h"
#include "comm/os/machine.h"

namespace fusecomm {
namespace {

constexpr std::string_view kOpening = R"({"traceEvents":[)";
constexpr std::string_view kClosing = "\n]}\n";
constexpr size_t kMostBufferedBytes = kMiB;

std::string Naming(std::string_view what, int rank, size_t track, std::string_view name) {
  return absl::StrFormat(
      ",\n"
      R"({"ph":"M","name":"%s_name","pid":%d,"tid":%d,"args":{"name":"%s"}})",
      what, rank, track, name);
}

double Microseconds(Duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

}  // namespace

Tracer::Tracer(Descriptor file, int rank)
    : file_(std::move(file)),
      rank_(rank),
      fork_generation_(ForkGeneration()),
      // Modulo a day, which leaves a double enough digits for nanoseconds.
      wall_clock_lead_(std::chrono::system_clock::now().time_since_epoch() % std::chrono::days(1) -
                       Now().time_since_epoch()),
      events_(Naming("process", rank, 0, absl::StrCat("rank ", rank))) {}

absl::StatusOr<Tracer*> Tracer::OfThisProcess(int rank) {
  const std::optional<std::string> path = EnvironmentVariable("FUSECOMM_TRACE");
  if (!path) return nullptr;
  static auto& mutex = *new Mutex;
  static Tracer* current = nullptr;
  const MutexLock lock(mutex);
  if (current != nullptr && current->fork_generation_ == ForkGeneration()) return current;

  Descriptor file(
      open(path->c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (rank == 0 ? O_TRUNC : 0), 0666));
  if (!file.valid()) return Invalid("FUSECOMM_TRACE: ", ErrnoError("write " + *path).message());
  if (std::exchange(current, new Tracer(std::move(file), rank)) == nullptr)
    std::atexit([] { current->Flush(); });
  return current;
}

void Tracer::Record(std::string_view category, std::string_view name, Time start, size_t bytes) {
  const std::string quoted =
      nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const bool compute = category == "pipeline";
  const MutexLock lock(mutex_);
  const Time end = Now();
  const size_t track =
      std::ranges::find_if(
          tracks_,
          [&](const Track& each) { return each.compute == compute && each.busy_until <= start; }) -
      tracks_.begin();
  if (track == tracks_.size()) {
    tracks_.push_back({compute});
    events_ += Naming("thread", rank_, track + 1, compute ? "pipeline" : "communication");
  }
  tracks_[track].busy_until = end;
  absl::StrAppendFormat(
      &events_,
      ",\n"
      R"({"ph":"X","cat":"%s","name":%s,"pid":%d,"tid":%d,"ts":%.3f,"dur":%.3f,"args":{"bytes":%d}})",
      category, quoted, rank_, track + 1, Microseconds(start.time_since_epoch() + wall_clock_lead_),
      Microseconds(end - start), bytes);
  if (events_.size() > kMostBufferedBytes) FlushLocked();
}

void Tracer::Flush() {
  if (fork_generation_ != ForkGeneration()) return;
  const MutexLock lock(mutex_);
  FlushLocked();
}

// Writes over the closing brackets, and closes again.
void Tracer::FlushLocked() {
  if (events_.empty()) return;
  while (flock(file_.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  const off_t length = lseek(file_.get(), 0, SEEK_END);
  const bool first = length < static_cast<off_t>(kOpening.size());
  if (first) events_.replace(0, 1, kOpening);
  events_ += kClosing;
  // A full disk loses the trace, but must not stop training.
  std::ignore = pwrite(file_.get(), events_.data(), events_.size(),
                       first ? 0 : length - static_cast<off_t>(kClosing.size()));
  flock(file_.get(), LOCK_UN);
  events_.clear();
}

}  // namespace fusecomm
