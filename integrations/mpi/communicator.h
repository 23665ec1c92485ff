// Owns a fusecomm communicator, and keeps its first failure. For any thread.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "fusecomm.h"

namespace fusecomm::mpi {

class Communicator {
 public:
  explicit Communicator(fusecomm_comm* comm)
      : comm_(comm), rank_(fusecomm_comm_rank(comm)), size_(fusecomm_comm_size(comm)) {}
  ~Communicator() { fusecomm_comm_destroy_within(comm_, 0); }

  fusecomm_comm* get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // Takes the result of this thread's last call of the library, and returns whether it is OK.
  bool Check(fusecomm_status status) {
    if (status != FUSECOMM_OK) Fail(status, fusecomm_last_error());
    return status == FUSECOMM_OK;
  }

  // The other ranks get the message too, unless they have a failure already.
  void Fail(fusecomm_status status, const std::string& message) {
    const std::lock_guard lock(mutex_);
    if (has_failed()) return;
    message_ = message;
    status_.store(status, std::memory_order_release);  // Pairs with status().
    fusecomm_comm_abort(comm_, message.c_str());
  }

  fusecomm_status status() const { return status_.load(std::memory_order_acquire); }
  bool has_failed() const { return status() != FUSECOMM_OK; }
  // Only once it has failed.
  const std::string& message() const { return message_; }

 private:
  fusecomm_comm* const comm_;
  const int rank_;
  const int size_;
  std::atomic<fusecomm_status> status_ = FUSECOMM_OK;
  std::mutex mutex_;
  std::string message_;
};

}  // namespace fusecomm::mpi
