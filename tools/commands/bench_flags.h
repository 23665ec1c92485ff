// The command line of `bench`, which takes every flag of nccl-tests.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/commands/command.h"
#include "tools/measure/bench_run.h"

namespace fusecomm::tools {

class BenchFlags {
 public:
  void Declare(CLI::App& app);
  // Checks the flags against each other, and fills in the fields below.
  absl::Status Resolve();
  // What can be checked only once the number of ranks is known.
  absl::Status CheckFor(int ranks, int local_ranks) const;
  // One for each dtype, op and root.
  std::vector<BenchSetting> Settings(int ranks) const;
  std::string_view memory_name() const;

  std::string test;  // Empty if there is nothing to measure, and only a page to draw.
  std::vector<std::string> saved_files;
  JobFlags job;
  BenchSetting setting{.max_bytes = 32 * kMiB};
  std::vector<size_t> sizes;
  int cycles = 1;  // 0 for no end.
  int per_iteration = 0;
  bool percentiles = false;
  int cpu_time = 0;
  int timestamps = 0;
  int memory_report = 0;
  std::string label;
  std::string json_file;
  std::string html_file;
  bool json = false;

 private:
  void DeclareWork(CLI::App& app);
  void DeclareBuffers(CLI::App& app);
  void DeclareOutput(CLI::App& app);
  void DeclareWithoutEffect(CLI::App& app);
  absl::Status ResolveFiles();
  absl::Status ResolveRanks();
  absl::Status ListSizes();
  absl::Status ListReductions();

  CollectiveCase example_;
  size_t min_bytes_ = 32 * kMiB;
  size_t step_bytes_ = kMiB;
  int step_factor_ = 1;
  std::vector<Op> ops_ = {Op::kSum};
  std::vector<DType> dtypes_ = {DType::kFloat32};
  std::vector<std::pair<DType, Op>> reductions_;
  bool all_roots_ = false;
  int gpus_ = 1;
  int threads_ = 1;
  int registration_ = 0;
  std::optional<std::pair<size_t, size_t>> offsets_;
  int ignored_ = 0;
};

}  // namespace fusecomm::tools
