// What the engine drives: a communicator.
#pragma once

#include <poll.h>

#include <cstddef>
#include <span>
#include <vector>

#include "comm/os/clock.h"
#include "comm/os/status.h"

namespace fusecomm {

class Request;

// Called only under the engine's lock.
class EngineClient {
 public:
  // Takes on a request, which it must Finish() some time.
  virtual void Admit(Request& request) = 0;
  // The same for one whose caller waits. It may poll that often to finish it at once.
  virtual void AdmitBlocking(Request& request, int polls) = 0;
  // Does a bounded amount of work, and returns whether there was any.
  virtual bool Progress() = 0;
  // The slow checks: deadlines and dead peers.
  virtual void CheckHealth(Time now) = 0;
  // Adds the descriptors that signal news, and returns until when it may sleep at the most.
  virtual Time PrepareToSleep(std::vector<pollfd>& descriptors) = 0;
  virtual void Awaken() = 0;
  // Ends what is pending, soon.
  virtual void Interrupt() = 0;
  // Finishes a pending request without its effect, and returns whether there was still time.
  virtual absl::StatusOr<bool> Cancel(Request& request) = 0;
  // Whether a pending request has a buffer that starts in `memory`.
  virtual bool Uses(std::span<const std::byte> memory) const = 0;

 protected:
  ~EngineClient() = default;
};

}  // namespace fusecomm
