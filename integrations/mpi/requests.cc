#include "integrations/mpi/requests.h"

#include <algorithm>

namespace fusecomm::mpi {
namespace {

struct Request {
  Handle handle;  // The program's.
  std::shared_ptr<Twin> twin;
  std::shared_ptr<Transfer> transfer;
  Handle inner = 0;  // The MPI's own, if the transfer only compares the call.
  bool is_complete = false;
};

struct Requests {
  std::atomic<size_t> outstanding = 0;  // In both lists.
  std::atomic<bool> has_failed = false;
  std::mutex mutex;
  std::vector<Request> pending;
  // The thread that tests one of these completes it, so that the error goes to that thread.
  std::vector<Request> failed;
};

Requests& requests = *new Requests;

bool AreNoneOurs() { return requests.outstanding.load(std::memory_order_acquire) == 0; }

// Returns whether it has left the pending ones.
bool Settle(Request& request) {
  if (!request.transfer->is_done()) return false;
  if (request.transfer->has_failed()) {
    requests.failed.push_back(request);
    requests.has_failed = true;
    return true;
  }
  int is_done = 1;
  if (request.inner != 0) pmpi.Test(&request.inner, &is_done, pmpi.status_ignore());
  if (is_done == 0) return false;
  request.transfer->Deliver();
  pmpi.Grequest_complete(request.handle);
  --requests.outstanding;
  return true;
}

void Progress() {
  Queue::ProgressAll();
  const std::unique_lock lock(requests.mutex, std::try_to_lock);
  if (lock) std::erase_if(requests.pending, Settle);
}

// The requests of one call, and where it reports on them.
struct Arguments {
  int count = 0;
  void* handles = nullptr;
  bool has_many_statuses = false;
  void* statuses = nullptr;
  const int* done_count = nullptr;  // With `done_indices`, for MPI_Testsome.
  const int* done_indices = nullptr;

  Handle operator[](int index) const { return pmpi.HandleAt(handles, index); }
};

// Writes the errors into the statuses, as MPI_ERR_IN_STATUS promises.
void WriteErrors(const Arguments& given, const std::vector<int>& errors, bool mpi_has_written) {
  if (given.statuses == pmpi.status_ignore()) return;
  const int statuses = given.done_count != nullptr ? *given.done_count : given.count;
  for (int place = 0; place < statuses; ++place) {
    const int error = errors[given.done_count != nullptr ? given.done_indices[place] : place];
    if (error == 0 && mpi_has_written) continue;
    std::memcpy(static_cast<std::byte*>(given.statuses) + place * pmpi.abi.status_bytes +
                    pmpi.abi.offset_of_error,
                &error, sizeof(error));
  }
}

// The MPI would give the error of a generalized request to the wrong communicator's handler.
int TestWithFailures(const Arguments& given, const std::function<int()>& test) {
  std::vector<std::pair<int, Request>> mine;
  std::unique_lock lock(requests.mutex);
  for (int index = 0; index < given.count; ++index) {
    const auto found = std::ranges::find(requests.failed, given[index], &Request::handle);
    if (found == requests.failed.end()) continue;
    if (!std::exchange(found->is_complete, true)) pmpi.Grequest_complete(found->handle);
    mine.emplace_back(index, *found);
  }
  const int code = test();
  std::erase_if(mine, [&](const auto& each) { return given[each.first] == each.second.handle; });
  for (const auto& [index, request] : mine) {
    requests.failed.erase(std::ranges::find(requests.failed, request.handle, &Request::handle));
    --requests.outstanding;
  }
  lock.unlock();

  if (mine.empty()) return code;
  if (!given.has_many_statuses) return mine[0].second.twin->Raise();
  std::vector<int> errors(given.count);
  for (const auto& [index, request] : mine) errors[index] = request.twin->Raise();
  WriteErrors(given, errors, code != 0);
  return pmpi.abi.err_in_status;
}

template <typename InMpi>
int TestAfterProgress(const Arguments& given, const InMpi& test) {
  if (AreNoneOurs()) return test();
  Progress();
  return requests.has_failed ? TestWithFailures(given, test) : test();
}

// `test` sets its argument to nonzero when the wait is over.
template <typename Test, typename Wait>
int WaitWithProgress(const Arguments& given, const Test& test, const Wait& wait) {
  for (Backoff backoff; !AreNoneOurs(); backoff.Pause()) {
    int is_over = 0;
    const int code = TestAfterProgress(given, [&] { return test(&is_over); });
    if (code != 0 || is_over != 0) return code;
  }
  return wait();
}

int Test(void* request, int* flag, void* status) {
  return TestAfterProgress({request != nullptr, request},
                           [&] { return pmpi.Test(request, flag, status); });
}

int Testany(int count, void* handles, int* index, int* flag, void* status) {
  return TestAfterProgress({count, handles},
                           [&] { return pmpi.Testany(count, handles, index, flag, status); });
}

int Testall(int count, void* handles, int* flag, void* statuses) {
  return TestAfterProgress({count, handles, true, statuses},
                           [&] { return pmpi.Testall(count, handles, flag, statuses); });
}

int Testsome(int count, void* handles, int* done, int* indices, void* statuses) {
  return TestAfterProgress({count, handles, true, statuses, done, indices},
                           [&] { return pmpi.Testsome(count, handles, done, indices, statuses); });
}

int Wait(void* request, void* status) {
  return WaitWithProgress(
      {request != nullptr, request}, [&](int* flag) { return pmpi.Test(request, flag, status); },
      [&] { return pmpi.Wait(request, status); });
}

int Waitany(int count, void* handles, int* index, void* status) {
  return WaitWithProgress(
      {count, handles},
      [&](int* flag) { return pmpi.Testany(count, handles, index, flag, status); },
      [&] { return pmpi.Waitany(count, handles, index, status); });
}

int Waitall(int count, void* handles, void* statuses) {
  return WaitWithProgress(
      {count, handles, true, statuses},
      [&](int* flag) { return pmpi.Testall(count, handles, flag, statuses); },
      [&] { return pmpi.Waitall(count, handles, statuses); });
}

int Waitsome(int count, void* handles, int* done, int* indices, void* statuses) {
  return WaitWithProgress(
      {count, handles, true, statuses, done, indices},
      [&](int* flag) {
        const int code = pmpi.Testsome(count, handles, done, indices, statuses);
        *flag = code == 0 && *done != 0;
        return code;
      },
      [&] { return pmpi.Waitsome(count, handles, done, indices, statuses); });
}

int Request_get_status(Handle request, int* flag, void* status) {
  return TestAfterProgress({1, &request},
                           [&] { return pmpi.Request_get_status(request, flag, status); });
}

template <auto kFunction, typename... Rest>
int GetStatuses(int count, void* handles, Rest... rest) {
  return TestAfterProgress({count, handles},
                           [&] { return (pmpi.*kFunction)(count, handles, rest...); });
}

// A peer may be waiting for our all-reduce before it sends. The ticker would see to that, but only
// after a millisecond.
template <typename N>
int Recv(void* buffer, N count, Handle type, int source, int tag, Handle comm, void* status) {
  if (AreNoneOurs()) return pmpi.For<N>().Recv(buffer, count, type, source, tag, comm, status);
  Handle request = 0;
  const int code = pmpi.For<N>().Irecv(buffer, count, type, source, tag, comm, &request);
  return code != 0 ? code : Wait(&request, status);
}

int Probe(int source, int tag, Handle comm, void* status) {
  return WaitWithProgress(
      {}, [&](int* flag) { return pmpi.Iprobe(source, tag, comm, flag, status); },
      [&] { return pmpi.Probe(source, tag, comm, status); });
}

int Mprobe(int source, int tag, Handle comm, void* message, void* status) {
  return WaitWithProgress(
      {}, [&](int* flag) { return pmpi.Improbe(source, tag, comm, flag, message, status); },
      [&] { return pmpi.Mprobe(source, tag, comm, message, status); });
}

}  // namespace

int StartAllReduce(Twin& twin, const Call& call, const std::function<int(void*)>& in_mpi,
                   void* request) {
  Twin::Started started = twin.Start(call);
  if (started.transfer == nullptr) return in_mpi(request);
  Handle inner = 0;
  if (const int code = started.needs_mpi ? in_mpi(&inner) : 0; code != 0) return code;
  const int code = pmpi.Grequest_start([](void*, void*) { return 0; }, [](void*) { return 0; },
                                       [](void*, int) { return 0; }, nullptr, request);
  if (code != 0) return code;
  const std::lock_guard lock(requests.mutex);
  requests.pending.push_back(
      {pmpi.HandleAt(request, 0), twin.shared_from_this(), std::move(started.transfer), inner});
  ++requests.outstanding;
  return 0;
}

void InterceptWaits(fusecomm_mpi_redirect redirect) {
  const auto intercept = [redirect](const char* name, auto* function) {
    if (pmpi.Function(name) != nullptr) redirect(name, reinterpret_cast<void*>(function));
  };
  intercept("Test", Test);
  intercept("Testany", Testany);
  intercept("Testall", Testall);
  intercept("Testsome", Testsome);
  intercept("Wait", Wait);
  intercept("Waitany", Waitany);
  intercept("Waitall", Waitall);
  intercept("Waitsome", Waitsome);
  intercept("Request_get_status", Request_get_status);
  intercept("Request_get_status_all", GetStatuses<&Library::Request_get_status_all, int*, void*>);
  intercept("Request_get_status_any",
            GetStatuses<&Library::Request_get_status_any, int*, int*, void*>);
  intercept("Request_get_status_some",
            GetStatuses<&Library::Request_get_status_some, int*, int*, void*>);
  intercept("Recv", Recv<int>);
  intercept("Recv_c", Recv<int64_t>);
  intercept("Probe", Probe);
  intercept("Mprobe", Mprobe);
}

}  // namespace fusecomm::mpi
