// A thread that does some work at an interval, for as long as there is any. It never calls the MPI.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace fusecomm::mpi {

class Ticker {
 public:
  // `work` returns whether it wants to run again.
  Ticker(std::chrono::microseconds interval, bool (*work)()) : interval_(interval), work_(work) {}

  // The work will run within the interval. The first call starts the thread.
  void Wake() {
    if (!is_wanted_) WakeSlowly();
  }
  void Stop();

 private:
  void WakeSlowly();
  void Loop();

  const std::chrono::microseconds interval_;
  bool (*const work_)();
  std::atomic<bool> is_wanted_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_parked_ = false;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace fusecomm::mpi
