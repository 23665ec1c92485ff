#include "benchmarks/harness.h"

#include <fcntl.h>
#include <malloc.h>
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
#include <fstream>
#include <memory>
#include <span>
#include <stdexcept>

namespace benchmarks {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kPageBytes = 4096;
constexpr size_t kMostBytesKept = size_t{32} << 20;
constexpr size_t kFewestCalls = 5;
constexpr size_t kMostCalls = 2000;
constexpr double kWarmupMicroseconds = 5'000;
constexpr double kTimedMicroseconds = 15'000;

std::byte* NextPage(std::byte* address) {
  return address + (-reinterpret_cast<uintptr_t>(address) % kPageBytes);
}

// Where malloc puts a buffer depends on what the program has allocated before. So this takes more
// than it needs, and every library gets the same offset.
class Buffer {
 public:
  Buffer(size_t bytes, size_t offset)
      : pages_bytes_(((offset + bytes) / kPageBytes + 1) * kPageBytes),
        allocation_(static_cast<std::byte*>(std::malloc(pages_bytes_ + kPageBytes)), &std::free),
        offset_(offset) {
    if (allocation_ == nullptr) throw std::bad_alloc();
  }

  std::byte* data() const { return NextPage(allocation_.get()) + offset_; }
  void DropPages() const { madvise(NextPage(allocation_.get()), pages_bytes_, MADV_DONTNEED); }

 private:
  size_t pages_bytes_;
  std::unique_ptr<std::byte, decltype(&std::free)> allocation_;
  size_t offset_;
};

struct alignas(128) Desk {
  std::atomic<uint64_t> barriers;
  std::array<Clock::time_point, 2> arrivals;  // At odd and even barriers.
  alignas(128) std::array<double, kMostCalls> microseconds;
};

class Harness {
 public:
  explicit Harness(Library& library)
      : library_(library),
        desks_(reinterpret_cast<Desk*>(MapShared("desks", library.size() * sizeof(Desk))),
               library.size()),
        crowded_(library.size() > sysconf(_SC_NPROCESSORS_ONLN)) {}

  void Run(const std::string& text) {
    const Case timed = Case::Parse(text);
    const double before = BarrierMicroseconds();
    const double microseconds = MedianMicroseconds(timed);
    const double after = BarrierMicroseconds();
    if (timed.bytes() > kMostBytesKept) malloc_trim(0);  // A dozen programs are alive at once.
    Barrier();
    if (library_.rank() != 0) return;
    std::printf("timed %s %.4f %.4f %.4f\n", text.c_str(), microseconds, before, after);
    std::fflush(stdout);
  }

 private:
  double MedianMicroseconds(const Case& timed) {
    const bool is_bucket = timed.memory == "bucket";
    const Buffer input(is_bucket ? 0 : timed.bytes(), timed.in_offset);
    const Buffer output(is_bucket || timed.in_place ? 0 : timed.bytes(), timed.out_offset);
    std::byte* in = input.data();
    std::byte* out = output.data();
    if (is_bucket) {
      const size_t stride = (timed.bytes() / kPageBytes + 1) * kPageBytes;
      in = library_.BucketMemory(timed.in_place ? stride : 2 * stride);
      out = in + stride;
    }
    if (timed.in_place) out = in;
    const std::function<void()> call = library_.Prepare(timed, in, out);
    const std::span floats(reinterpret_cast<float*>(in),
                           timed.input_bytes(library_.rank(), library_.size()) / sizeof(float));
    // The allocation may hold the right result of an earlier case.
    Rewrite({reinterpret_cast<float*>(out), timed.bytes() / sizeof(float)});
    WriteTestInput(floats, library_.rank());
    call();
    CheckOutput(timed, reinterpret_cast<float*>(out), library_.rank(), library_.size());

    const auto prepare = [&] {
      if (timed.memory == "fresh") (timed.in_place ? input : output).DropPages();
      Rewrite(floats);
    };
    const auto calls_in = [](double microseconds, double each, size_t fewest) {
      return std::clamp(static_cast<size_t>(microseconds / (each + 1)), fewest, kMostCalls);
    };
    double estimate = Time(prepare, call, 1);
    if (estimate < kWarmupMicroseconds)
      estimate = Time(prepare, call, calls_in(kWarmupMicroseconds, estimate, 1));
    return Time(prepare, call, calls_in(kTimedMicroseconds, estimate, kFewestCalls));
  }

  double BarrierMicroseconds() {
    constexpr int kBarriers = 1000;
    if (crowded_) return 0;
    Barrier();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kBarriers; ++i) Barrier();
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / kBarriers;
  }

  double Time(const std::function<void()>& prepare, const std::function<void()>& call,
              size_t calls) {
    for (size_t i = 0; i < calls; ++i) {
      prepare();
      const Clock::time_point start = StartTogether();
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

  // Ranks leave a barrier up to a cache line's crossing apart, which is as long as a small call
  // takes. So they go by the clock.
  Clock::time_point StartTogether() {
    const size_t turn = barriers_ % 2;
    desks_[library_.rank()].arrivals[turn] = Clock::now();
    Barrier();
    Clock::time_point last;
    for (const Desk& desk : desks_) last = std::max(last, desk.arrivals[turn]);
    Clock::time_point now = Clock::now();
    while (!crowded_ && now < last + std::chrono::microseconds(1)) now = Clock::now();
    return now;
  }

  // The bits are a float near 1 in every dtype.
  static void Rewrite(std::span<float> floats) {
    std::ranges::fill(floats, std::bit_cast<float>(0x3f803f80));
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

std::string InScratch(const std::string& name) {
  const char* folder = std::getenv("BENCHMARK_SCRATCH");
  if (folder == nullptr)
    throw std::runtime_error("BENCHMARK_SCRATCH must name an empty folder in /dev/shm");
  return folder + ("/" + name);
}

}  // namespace

std::byte* MapShared(const std::string& name, size_t bytes) {
  const int file = open(InScratch(name).c_str(), O_RDWR | O_CREAT, 0600);
  void* data = posix_fallocate(file, 0, static_cast<off_t>(bytes)) == 0
                   ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                   : MAP_FAILED;
  close(file);
  if (data == MAP_FAILED) throw std::runtime_error("cannot map shared memory in BENCHMARK_SCRATCH");
  return static_cast<std::byte*>(data);
}

int RunCases(Library& library, int argc, char** argv) {
  Harness harness(library);
  for (const char* text : std::span(argv, argc).subspan(1)) harness.Run(text);
  if (argc > 1) return 0;
  std::ifstream pipe(InScratch("cases." + std::to_string(library.rank())));
  for (std::string text; pipe >> text;) harness.Run(text);
  return 0;
}

}  // namespace benchmarks
