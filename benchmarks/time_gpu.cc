// On one GPU: packing and unpacking gpt2-124m beside a plain copy, and the host's time for starting
// an all-reduce beside a bare NCCL call.
#include <algorithm>
#include <cstdio>
#include <functional>

#include "comm/backend/nccl/session.h"
#include "comm/memory/cuda/gpu.h"
#include "comm/os/clock.h"
#include "fusecomm.hpp"
#include "tools/input/models.h"

namespace fusecomm {
namespace {

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

// `finish` is timed only if `through_finish`.
double MedianMicroseconds(int calls, const std::function<void()>& start,
                          const std::function<void()>& finish, bool through_finish) {
  std::vector<double> times(calls);
  for (double& time : times) {
    const Time before = Now();
    start();
    const Time started = Now();
    finish();
    time = ToSeconds((through_finish ? Now() : started) - before) * 1e6;
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void TimePacking(const cuda::Gpu& gpu, int calls) {
  const Plan plan = Plan::Create(tools::ModelTensors("gpt2-124m").value(), {}).value();
  const std::vector<size_t> offsets = plan.ByteOffsets(&Bucket::dtype);
  const std::shared_ptr<std::byte> buckets = gpu.Allocate(offsets.back()).value();
  const std::shared_ptr<std::byte> twin = gpu.Allocate(offsets.back()).value();
  std::vector<std::shared_ptr<std::byte>> gradients;
  std::vector<CopyList> packs(plan.buckets().size(),
                              {.from = DType::kFloat32, .to = DType::kFloat32});
  std::vector<CopyList> unpacks = packs;
  for (size_t tensor = 0; tensor < plan.tensors().size(); ++tensor) {
    const size_t count = plan.tensors()[tensor].count;
    const Placement& place = plan.PlacementOf(tensor);
    std::byte* const own =
        gradients.emplace_back(gpu.Allocate(count * sizeof(float)).value()).get();
    std::byte* const packed = buckets.get() + offsets[place.bucket] + place.offset * sizeof(float);
    packs[place.bucket].entries.push_back({own, packed, count});
    unpacks[place.bucket].entries.push_back({packed, own, count});
  }
  const auto synchronize = [&] {
    Require(gpu.driver().Check("wait", gpu.driver().cuStreamSynchronize(nullptr)));
  };
  const double copy = MedianMicroseconds(
      calls,
      [&] { gpu.driver().cuMemcpyAsync(twin.get(), buckets.get(), offsets.back(), nullptr); },
      synchronize, true);
  for (const std::vector<CopyList>* lists : {&packs, &unpacks}) {
    const double time = MedianMicroseconds(
        calls,
        [&] {
          for (const CopyList& list : *lists) Require(gpu.launcher().Copy(list, {}, nullptr));
        },
        synchronize, true);
    std::printf("%s: %.0f us, %.0f%% of the speed of one copy (%.0f us)\n",
                lists == &packs ? "pack" : "unpack", time, 100 * copy / time, copy);
  }
}

void TimeStarting(fusecomm_comm* comm, cuda::Gpu& gpu, int calls) {
  constexpr size_t kCount = 1024;
  const std::shared_ptr<std::byte> in = gpu.Allocate(kCount * sizeof(float)).value();
  const std::shared_ptr<std::byte> out = gpu.Allocate(kCount * sizeof(float)).value();
  const nccl::Api& api = *nccl::Api::Get().value();
  const auto session = std::make_shared<nccl::Session>(api, gpu, 0, 1, absl::OkStatus);
  nccl::Session& bare = *session;
  nccl::UniqueId id{};
  Require(api.Check("make a unique id", api.ncclGetUniqueId(&id)));
  Require(bare.Join(id, /*collnet=*/false, /*blocking=*/true));
  while (!bare.IsIdle().value()) {
  }
  const double theirs = MedianMicroseconds(
      calls,
      [&] {
        Require(api.Check(
            "reduce", api.ncclAllReduce(in.get(), out.get(), kCount, *nccl::TypeOf(DType::kFloat32),
                                        0, bare.comm(), bare.stream())));
      },
      [&] { gpu.driver().cuStreamSynchronize(bare.stream()); }, false);

  const fusecomm_call_options options{.struct_size = sizeof(options), .memory = FUSECOMM_DEVICE};
  cpp::Request request;
  const double ours = MedianMicroseconds(
      calls,
      [&] {
        request = cpp::Create(fusecomm_all_reduce, comm, in.get(), out.get(), kCount,
                              FUSECOMM_FLOAT32, FUSECOMM_SUM, &options);
      },
      [&] { cpp::Wait(std::move(request)); }, false);
  std::printf("starting an all-reduce: %.2f us, %.2f us more than NCCL alone\n", ours,
              ours - theirs);
  bare.Close();
}

}  // namespace
}  // namespace fusecomm

// The argument is the number of timed calls.
int main(int argc, char** argv) try {
  using namespace fusecomm;
  const int calls = argc > 1 ? std::stoi(argv[1]) : 200;
  const cpp::Comm comm = cpp::Create(fusecomm_comm_create, nullptr);
  cpp::Check(fusecomm_comm_open_gpu(comm.get(), 0));
  cuda::Gpu& gpu = *cuda::Gpu::Get(0).value();
  const cuda::Gpu::Scope scope(gpu);
  TimePacking(gpu, calls);
  TimeStarting(comm.get(), gpu, calls);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
