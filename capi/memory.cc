#include <pthread.h>

#include <map>

#include "capi/boundary.h"
#include "comm/os/mutex.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

struct LocalAllocation {
  std::shared_ptr<std::byte> memory;
  size_t bytes;
};

struct LocalAllocations {
  Mutex mutex;
  std::map<void*, LocalAllocation> by_address ABSL_GUARDED_BY(mutex);
};

LocalAllocations& AllLocal() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static LocalAllocations& all = []() -> LocalAllocations& {
    const auto unlock = []() ABSL_NO_THREAD_SAFETY_ANALYSIS { AllLocal().mutex.unlock(); };
    pthread_atfork([]() ABSL_NO_THREAD_SAFETY_ANALYSIS { AllLocal().mutex.lock(); }, unlock,
                   unlock);
    return *new LocalAllocations;
  }();
  return all;
}

}  // namespace

fusecomm_status fusecomm_alloc(fusecomm_comm* comm, size_t bytes,
                               const fusecomm_alloc_options* options, void** data) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(data);
    *data = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_alloc_options known, ReadSized(options));
    FUSECOMM_ASSIGN_OR_RETURN(const BufferLocation location, LocationOf(known.memory, nullptr));
    FUSECOMM_ASSIGN_OR_RETURN(*data, comm->comm->Allocate(bytes, location.memory));
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_free(fusecomm_comm* comm, void* data) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(comm);
    return data == nullptr ? absl::OkStatus() : comm->comm->Free(data);
  });
}

fusecomm_status fusecomm_alloc_local(fusecomm_comm* comm, size_t bytes, void** data) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(data);
    *data = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> memory,
                              comm->comm->host_allocator().AllocateLocally(bytes));
    LocalAllocations& all = AllLocal();
    const MutexLock lock(all.mutex);
    all.by_address[*data = memory.get()] = {memory, bytes};
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_free_local(void* data) {
  return Guarded([&] {
    if (data == nullptr) return absl::OkStatus();
    LocalAllocations& all = AllLocal();
    decltype(all.by_address)::node_type freed;
    {
      const MutexLock lock(all.mutex);
      freed = all.by_address.extract(data);
    }
    if (freed.empty()) return Invalid("free_local: that address is not from fusecomm_alloc_local");
    const LocalAllocation& allocation = freed.mapped();
    const auto uses = [&](const std::shared_ptr<Runtime>& runtime) {
      return runtime->engine().IsInUse({allocation.memory.get(), allocation.bytes});
    };
    if (std::ranges::none_of(Runtime::All(), uses)) return absl::OkStatus();
    const MutexLock lock(all.mutex);
    all.by_address.insert(std::move(freed));
    return Invalid("free_local: a pending request still uses that memory; wait for it first");
  });
}
