// The communicator of a measuring command, and the chores of measuring with several ranks.
#pragma once

#include <string_view>
#include <vector>

#include "fusecomm.hpp"

namespace fusecomm::tools {

class BenchmarkGroup {
 public:
  BenchmarkGroup(const fusecomm_comm_options& options, fusecomm_memory memory);
  ~BenchmarkGroup() { ShowProgress(""); }

  fusecomm_comm* comm() const { return comm_.get(); }
  const fusecomm_comm_info& info() const { return info_; }
  const char* backend() const { return memory_ == FUSECOMM_DEVICE ? "nccl" : info_.backend; }
  double startup_ms() const { return startup_ms_; }
  int rank() const { return fusecomm_comm_rank(comm()); }
  int size() const { return fusecomm_comm_size(comm()); }
  bool is_first() const { return rank() == 0; }

  void Barrier() const { cpp::Check(fusecomm_barrier(comm(), nullptr, nullptr)); }
  double Combine(double value, fusecomm_op op) const;

  // One line on a terminal's stderr, from the first rank, which the next call replaces.
  void ShowProgress(std::string_view text) const;

 private:
  fusecomm_memory memory_;
  cpp::Comm comm_;
  fusecomm_comm_info info_{};
  double startup_ms_ = 0;
};

struct Spread {
  static Spread Of(std::vector<double> samples);

  double median = 0;
  double least = 0;
  double most = 0;
};

}  // namespace fusecomm::tools
