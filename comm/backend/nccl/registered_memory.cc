#include "comm/backend/nccl/registered_memory.h"

#include "absl/cleanup/cleanup.h"
#include "comm/core/text.h"

namespace fusecomm::nccl {
namespace {

struct Registered final : Allocation {
  Registered(Session& owner, void* data, size_t bytes) : session(owner.shared_from_this()) {
    memory = {static_cast<std::byte*>(data), bytes};
  }
  // ncclMemFree may unmap it under the caller's kernels.
  ~Registered() override {
    session->gpu().ReleaseWhenIdle([session = session, handle = handle, data = memory.data()] {
      session->Deregister(handle);
      session->api().ncclMemFree(data);
    });
  }

  std::shared_ptr<Session> session;
  void* handle = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Allocation>> AllocateRegistered(Session& session, size_t bytes) {
  const cuda::Gpu::Scope scope(session.gpu());
  const Api& api = session.api();
  bytes = std::max<size_t>(bytes, 1);
  void* data = nullptr;
  int result = api.ncclMemAlloc(&data, bytes);
  if (result != 0 && session.gpu().AwaitReleases()) result = api.ncclMemAlloc(&data, bytes);
  if (result != 0) return Exhausted(api.Check("allocate " + FormatBytes(bytes), result).message());
  auto allocation = std::make_unique<Registered>(session, data, bytes);
  FUSECOMM_ASSIGN_OR_RETURN(allocation->handle, session.Register(data, bytes));

  // On a stream of its own, since the session's may hold a recv that waits for its peer.
  const cuda::Driver& driver = session.gpu().driver();
  FUSECOMM_ASSIGN_OR_RETURN(const cuda::Stream stream, session.gpu().CreateUrgentStream());
  const absl::Cleanup destroy = [&] { driver.cuStreamDestroy_v2(stream); };
  FUSECOMM_RETURN_IF_ERROR(
      driver.Check("zero memory", driver.cuMemsetD8Async(data, 0, bytes, stream)));
  FUSECOMM_RETURN_IF_ERROR(driver.Check("zero memory", driver.cuStreamSynchronize(stream)));
  return allocation;
}

}  // namespace fusecomm::nccl
