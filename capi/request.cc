#include <vector>

#include "capi/boundary.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

absl::Status CheckProcess(const fusecomm_request* request) {
  if (request == nullptr || !request->inherited()) return absl::OkStatus();
  return Invalid("this process is a fork; the request belongs to its parent");
}

absl::Status CheckProcess(std::span<fusecomm_request* const> requests) {
  absl::Status status;
  for (const fusecomm_request* request : requests) status.Update(CheckProcess(request));
  return status;
}

void Show(Engine::Hook hook, int (**function)(void* context), void** context) {
  if (function != nullptr) *function = hook.function;
  if (context != nullptr) *context = hook.context;
}

}  // namespace

fusecomm_status fusecomm_wait(fusecomm_request* request) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    const std::unique_ptr<fusecomm_request> owned(request);
    return owned->request->Wait();
  });
}

fusecomm_status fusecomm_test(fusecomm_request* request, int* done) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_REQUIRE(done);
    *done = 1;  // So that a loop that polls it ends.
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    const RequestPtr held = request->request;  // A callback may release the handle.
    *done = held->Test() ? 1 : 0;
    return *done != 0 ? held->status() : absl::OkStatus();
  });
}

fusecomm_status fusecomm_wait_for(fusecomm_request* request, double seconds) {
  bool done = true;
  const fusecomm_status status = Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    FUSECOMM_ASSIGN_OR_RETURN(const Duration timeout, TimeoutOf(seconds));
    const RequestPtr held = request->request;
    done = held->WaitUntil(Now() + timeout);
    return done ? held->status() : absl::OkStatus();
  });
  return done ? status : FUSECOMM_PENDING;
}

fusecomm_status fusecomm_wait_all(fusecomm_request** requests, size_t count) {
  return Guarded([&] {
    if (count > 0) FUSECOMM_REQUIRE(requests);
    FUSECOMM_RETURN_IF_ERROR(CheckProcess({requests, count}));
    absl::Status first_failure;
    for (fusecomm_request*& request : std::span(requests, count)) {
      const std::unique_ptr<fusecomm_request> owned(std::exchange(request, nullptr));
      if (owned != nullptr) first_failure.Update(owned->request->Wait());
    }
    return first_failure;
  });
}

fusecomm_status fusecomm_wait_any(fusecomm_request** requests, size_t count, size_t* index) {
  return Guarded([&] {
    if (count > 0) FUSECOMM_REQUIRE(requests);
    FUSECOMM_RETURN_IF_ERROR(CheckProcess({requests, count}));
    FUSECOMM_REQUIRE(index);
    std::vector<Request*> pending;
    for (const fusecomm_request* request : std::span(requests, count)) {
      pending.push_back(request == nullptr ? nullptr : request->request.get());
    }
    *index =
        std::ranges::any_of(pending, std::identity()) ? WaitAny(pending).value_or(count) : count;
    if (*index == count) return absl::OkStatus();
    const std::unique_ptr<fusecomm_request> owned(std::exchange(requests[*index], nullptr));
    return owned->request->status();
  });
}

fusecomm_status fusecomm_on_completion(fusecomm_request* request, fusecomm_callback callback,
                                       void* context) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    FUSECOMM_REQUIRE(callback);
    const RequestPtr held = request->request;
    held->OnCompletion([callback, context](const absl::Status& status) {
      callback(CodeOf(status), std::string(status.message()).c_str(), context);
    });
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_stream_wait(fusecomm_request* request, void* stream) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    return request->request->OrderStream(stream);
  });
}

void fusecomm_request_release(fusecomm_request* request) {
  if (request != nullptr && !request->inherited()) delete request;
}

fusecomm_status fusecomm_cancel(fusecomm_request* request, int* cancelled) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_REQUIRE(cancelled);
    *cancelled = 0;
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    const RequestPtr held = request->request;
    FUSECOMM_ASSIGN_OR_RETURN(const bool was_in_time, held->Cancel());
    *cancelled = was_in_time ? 1 : 0;
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_request_descriptor(fusecomm_request* request, int* descriptor) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(request);
    FUSECOMM_REQUIRE(descriptor);
    *descriptor = -1;
    FUSECOMM_RETURN_IF_ERROR(CheckProcess(request));
    request->has_event = true;
    FUSECOMM_ASSIGN_OR_RETURN(*descriptor, request->request->OpenEvent());
    return absl::OkStatus();
  });
}

void fusecomm_set_interrupt_check(int (*check)(void* context), void* context) {
  Engine::HooksOfThisThread().interrupt_check = {check, context};
}

void fusecomm_get_interrupt_check(int (**check)(void* context), void** context) {
  Show(Engine::HooksOfThisThread().interrupt_check, check, context);
}

void fusecomm_set_wait_hook(int (*hook)(void* context), void* context) {
  Engine::HooksOfThisThread().while_idle = {hook, context};
}

void fusecomm_get_wait_hook(int (**hook)(void* context), void** context) {
  Show(Engine::HooksOfThisThread().while_idle, hook, context);
}
