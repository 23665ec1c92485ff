// The parts of Communicator that concern device memory.

#include <algorithm>
#include <numeric>
#include "comm/communicator.h"
#include "comm/control_collectives.h"
#include "comm/core/signature.h"
#include "comm/device.h"
#include "comm/device_setup.h"
#include "comm/memory/host/copy_list.h"
#include "comm/memory/host/reduce.h"

namespace fusecomm {
namespace {

absl::StatusOr<std::vector<Signature>> GatherSignatures(Communicator& comm, const Call& call) {
  const Signature own{KeyOf(call, 0), DetailsOf(call)};
  std::vector<Signature> all(comm.size());
  FUSECOMM_RETURN_IF_ERROR(comm.Run(Call{.collective = Collective::kAllGather,
                                         .in = &own,
                                         .out = all.data(),
                                         .count = sizeof(own),
                                         .label = "fusecomm: a GPU call's signature"}));
  return all;
}

}  // namespace

void Communicator::DeleteDevice::operator()(Device* device) const { delete device; }

absl::Status Communicator::ReplaceDevice(int gpu, bool collnet) {
  const auto install = [this](Device* device) {
    std::unique_ptr<Device, DeleteDevice> earlier(device);  // Deleted after the lock is released.
    const Engine::Lock lock(engine());
    queue_->ConnectDevice(device);
    device_ = device;
    owned_device_.swap(earlier);
  };
  const auto meanwhile = [this] {
    engine().Poll();
    return queue_->is_open() ? absl::OkStatus()
                             : Error(absl::StatusCode::kAborted, "the communicator has failed");
  };
  install(nullptr);
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<Device> device,
                            StartDevice(*this, gpu, collnet, meanwhile));
  install(device.release());
  return absl::OkStatus();
}

absl::Status Communicator::OpenGpu(int gpu) {
  FUSECOMM_RETURN_IF_ERROR(CheckProcess());
  if (device_ == nullptr) {
    const std::scoped_lock lock(opening_mutex_);
    if (device_ == nullptr) return ReplaceDevice(gpu >= 0 ? gpu : settings_.gpu, /*collnet=*/false);
  }
  if (gpu < 0 || gpu == this->gpu()) return absl::OkStatus();
  return Invalid("the communicator is on GPU ", this->gpu(), ", not on GPU ", gpu);
}

int Communicator::gpu() const { return device_ == nullptr ? -1 : device_.load()->gpu().ordinal(); }

absl::Status Communicator::RequestSharp() {
  if (const absl::Status started = ReplaceDevice(settings_.gpu, /*collnet=*/true); !started.ok()) {
    if (!queue_->is_open()) return started;
    sharp_.reason = started.message();  // The first use of the GPU tries again, without SHARP.
  } else {
    FUSECOMM_ASSIGN_OR_RETURN(const Probed probed, ProbeSharp(*this, *device_));
    sharp_ = probed.verdict;
    if (!probed.unanimous && settings_.sharp == sharp::Mode::kAuto) {
      sharp_ = {sharp::State::kInactive, sharp_.reason + "; so all ranks do without"};
      FUSECOMM_RETURN_IF_ERROR(ReplaceDevice(settings_.gpu, /*collnet=*/false));
    }
  }
  if (sharp_.state == sharp::State::kActive) return absl::OkStatus();
  if (settings_.sharp == sharp::Mode::kRequire)
    return Unsupported("SHARP is required, but not active: ", sharp_.reason);
  settings_.Log(LogLevel::kWarning, rank_, "SHARP is not active: " + sharp_.reason);
  return absl::OkStatus();
}

SharpReport Communicator::sharp() const {
  return device_ == nullptr ? SharpReport{sharp_} : device_.load()->Report(sharp_);
}

absl::Status Communicator::CompareAcrossRanks(const Call& call) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<Signature> all, GatherSignatures(*this, call));
  if (std::ranges::all_of(all, [&](const Signature& each) { return each.key == all[0].key; }))
    return absl::OkStatus();
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  const absl::Status mismatch = DescribeMismatch(counters().collectives + 1, ranks, all);
  Fail(mismatch);
  return mismatch;
}

template <typename Work>
absl::StatusOr<RequestPtr> Communicator::StartOnDevice(const Work& work,
                                                       const CallOptions& options) {
  FUSECOMM_RETURN_IF_ERROR(Device::Check(work));
  FUSECOMM_RETURN_IF_ERROR(OpenGpu());
  Device& device = *device_;
  FUSECOMM_RETURN_IF_ERROR(device.CheckStream(options.location.stream));
  if constexpr (std::is_same_v<Work, Call>) {
    if (settings_.compare_gpu_calls || options.always_compare)
      FUSECOMM_RETURN_IF_ERROR(CompareAcrossRanks(work));
  }
  // The queue has it first, because enqueueing can wait for peers, and so needs a deadline.
  const auto operation = std::make_shared<DeviceOperation>(device.gpu(), work, options);
  Launch(operation, /*urgent=*/false);
  if (const absl::Status status = device.Enqueue(*operation); !status.ok()) {
    Fail(WithContext(absl::StrCat("rank ", rank_), status));
  }
  operation->enqueueing = false;
  return operation;
}

template absl::StatusOr<RequestPtr> Communicator::StartOnDevice(const Call&, const CallOptions&);
template absl::StatusOr<RequestPtr> Communicator::StartOnDevice(const std::span<const Message>&,
                                                                const CallOptions&);

absl::StatusOr<std::byte*> Communicator::AllocateOnDevice(size_t bytes) {
  FUSECOMM_RETURN_IF_ERROR(OpenGpu());
  nccl::Session& session = device_.load()->session();
  const nccl::Session::Entry entry(session);
  const absl::StatusOr<std::byte*> data = session.Allocate(bytes);
  const absl::Status everywhere = WithContext("alloc", ShareStatus(*this, data.status()));
  if (everywhere.ok()) return data;
  if (data.ok()) session.Free(*data);
  return everywhere;
}

absl::Status Communicator::FreeOnDevice(void* data) {
  nccl::Session& session = device_.load()->session();
  const nccl::Session::Entry entry(session);
  {
    const Engine::Lock lock(engine());
    FUSECOMM_RETURN_IF_ERROR(CheckFreeable(data, session.BytesAt(data)));
  }
  session.Free(data);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<std::byte>> Communicator::AllocateAlone(size_t bytes,
                                                                       MemoryKind memory) {
  if (memory == MemoryKind::kDevice) return device_.load()->gpu().Allocate(bytes);
  constexpr std::align_val_t kAlignment{256};
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(operator new(bytes, kAlignment)),
                                    [](std::byte* owned) { operator delete(owned, kAlignment); });
}

absl::Status Communicator::Apply(const CopyList& copies, const BufferLocation& location) {
  if (location.memory == MemoryKind::kDevice) {
    const cuda::Gpu& gpu = device_.load()->gpu();
    const cuda::Gpu::Scope scope(gpu);
    return gpu.launcher().Copy(copies, {}, location.stream);
  }
  for (Task task = kernels::RunCopies(copies); task.Step();) {
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Communicator::SumOfSquares(std::span<const Elements> ranges,
                                                  const BufferLocation& location) {
  if (location.memory == MemoryKind::kDevice)
    return device_.load()->gpu().SumOfSquares(ranges, location.stream);
  double sum = 0;
  for (const Elements& range : ranges) sum += kernels::SumOfSquares(range);
  return sum;
}

}  // namespace fusecomm
