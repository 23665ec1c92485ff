#include "benchmarks/harness.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <span>
#include <sstream>
#include <stdexcept>

namespace benchmarks {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kPageBytes = 4096;
constexpr size_t kWarmups = 3;
constexpr size_t kFewestCalls = 5;
constexpr size_t kMostCalls = 4000;
constexpr double kMicrosecondsACase = 60'000;

struct alignas(128) Desk {
  std::atomic<uint64_t> barriers;
  alignas(128) std::array<double, kMostCalls> microseconds;
};

class Harness {
 public:
  explicit Harness(Library& library)
      : library_(library),
        desks_(reinterpret_cast<Desk*>(MapShared("desks", library.size() * sizeof(Desk))),
               library.size()),
        crowded_(library.size() > sysconf(_SC_NPROCESSORS_ONLN)) {}

  double MedianMicroseconds(const Case& timed) {
    const size_t bytes = std::reduce(timed.sizes.begin(), timed.sizes.end());
    const size_t stride = (bytes / kPageBytes + 1) * kPageBytes;
    const bool in_place = timed.name == "all_reduce" || timed.name == "broadcast";
    const size_t total = in_place ? stride : 2 * stride;
    const std::unique_ptr<void, decltype(&std::free)> user(std::aligned_alloc(kPageBytes, total),
                                                           &std::free);
    std::byte* const in = timed.memory == "bucket" ? library_.BucketMemory(total)
                                                   : static_cast<std::byte*>(user.get());
    const std::function<void()> call = library_.Prepare(timed, in, in + stride);
    // The bits are a float near 1 in every dtype.
    const std::span<uint32_t> words(reinterpret_cast<uint32_t*>(in), bytes / sizeof(uint32_t));
    const double estimate = Time(call, words, kWarmups);
    CheckSum(timed, words);
    return Time(
        call, words,
        std::clamp(static_cast<size_t>(kMicrosecondsACase / estimate), kFewestCalls, kMostCalls));
  }

  double BarrierMicroseconds() {
    constexpr int kBarriers = 2000;
    if (crowded_) return 0;
    Barrier();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kBarriers; ++i) Barrier();
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / kBarriers;
  }

 private:
  static constexpr uint32_t kInput = 0x3f803f80;

  double Time(const std::function<void()>& call, std::span<uint32_t> words, size_t calls) {
    for (size_t i = 0; i < calls; ++i) {
      Rewrite(words);
      Barrier();
      const Clock::time_point start = Clock::now();
      call();
      desks_[library_.rank()].microseconds[i] =
          std::chrono::duration<double, std::micro>(Clock::now() - start).count();
      if (crowded_) Barrier();  // Rewriting must not take the core from a rank that is being timed.
    }
    Barrier();
    std::vector<double> slowest(calls);
    for (const Desk& desk : desks_) {
      for (size_t i = 0; i < calls; ++i) slowest[i] = std::max(slowest[i], desk.microseconds[i]);
    }
    Barrier();
    std::ranges::sort(slowest);
    return slowest[calls / 2];
  }

  [[gnu::optimize("O3")]] static void Rewrite(std::span<uint32_t> words) {
    for (uint32_t& word : words) word = kInput;
  }

  void CheckSum(const Case& timed, std::span<const uint32_t> words) const {
    if (timed.name != "all_reduce" || timed.dtype != "float32") return;
    const float sum = std::bit_cast<float>(kInput) * static_cast<float>(library_.size());
    if (!std::ranges::all_of(words,
                             [sum](uint32_t word) { return std::bit_cast<float>(word) == sum; })) {
      throw std::runtime_error("the all-reduce gave a wrong sum");
    }
  }

  void Barrier() {
    desks_[library_.rank()].barriers = ++barriers_;
    for (const Desk& desk : desks_) {
      while (desk.barriers < barriers_) {
        if (crowded_) sched_yield();
      }
    }
  }

  Library& library_;
  std::span<Desk> desks_;
  bool crowded_;
  uint64_t barriers_ = 0;
};

Case ParseCase(const std::string& text) {
  Case parsed;
  std::istringstream fields(text);
  for (std::string* field : {&parsed.name, &parsed.dtype, &parsed.memory})
    std::getline(fields, *field, ':');
  for (std::string size; std::getline(fields, size, ',');)
    parsed.sizes.push_back(std::stoull(size));
  return parsed;
}

}  // namespace

std::byte* MapShared(const std::string& name, size_t bytes) {
  const char* folder = std::getenv("BENCHMARK_SCRATCH");
  if (folder == nullptr)
    throw std::runtime_error("BENCHMARK_SCRATCH must name an empty folder in /dev/shm");
  const int file = open((folder + ("/" + name)).c_str(), O_RDWR | O_CREAT, 0600);
  void* data = posix_fallocate(file, 0, static_cast<off_t>(bytes)) == 0
                   ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                   : MAP_FAILED;
  close(file);
  if (data == MAP_FAILED) throw std::runtime_error("cannot map shared memory in BENCHMARK_SCRATCH");
  return static_cast<std::byte*>(data);
}

int RunCases(Library& library, int argc, char** argv) {
  Harness harness(library);
  for (const char* text : std::span(argv, argc).subspan(1)) {
    const double before = harness.BarrierMicroseconds();
    const double microseconds = harness.MedianMicroseconds(ParseCase(text));
    const double after = harness.BarrierMicroseconds();
    if (library.rank() == 0)
      std::printf("timed %s %.4f %.4f %.4f\n", text, microseconds, before, after);
  }
  return 0;
}

}  // namespace benchmarks
