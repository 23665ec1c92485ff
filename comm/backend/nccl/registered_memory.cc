#include "comm/backend/nccl/registered_memory.h"

#include "absl/cleanup/cleanup.h"
#include "comm/core/text.h"

namespace fusecomm::nccl {
namespace {

struct Registered final : Allocation {
  Registered(Session& owner, void* data, size_t bytes) : session(owner) {
    memory = {static_cast<std::byte*>(data), bytes};
  }
  ~Registered() override {
    const Session::Entry entry(session);
    if (session.comm() != nullptr && handle != nullptr)
      session.api().ncclCommDeregister(session.comm(), handle);
    session.api().ncclMemFree(memory.data());
  }

  Session& session;
  void* handle = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Allocation>> AllocateRegistered(Session& session, size_t bytes) {
  const Session::Entry entry(session);
  const Api& api = session.api();
  FUSECOMM_RETURN_IF_ERROR(session.IsIdle().status());
  bytes = std::max<size_t>(bytes, 1);
  void* data = nullptr;
  const absl::Status allocated =
      api.Check("allocate " + FormatBytes(bytes), api.ncclMemAlloc(&data, bytes));
  if (!allocated.ok()) return Exhausted(allocated.message());
  auto allocation = std::make_unique<Registered>(session, data, bytes);
  FUSECOMM_RETURN_IF_ERROR(api.Check(
      "register memory", api.ncclCommRegister(session.comm(), data, bytes, &allocation->handle)));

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
