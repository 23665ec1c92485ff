// A run of `bench` as JSON. Format 2 only adds to format 1, which has no field "format".
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/commands/command.h"
#include "tools/measure/bench_run.h"

namespace fusecomm::tools {

inline constexpr int kBenchFormat = 2;

Json BenchRowJson(const BenchRow& row);

// What a page shows of a run.
struct SavedRun {
  struct Timing {
    double time_us;
    double busbw_gbs;
    std::optional<double> p99_us;
  };
  struct Row {
    std::string variant;  // Its type, op and root.
    size_t bytes;
    Timing out_of_place;
    std::optional<Timing> in_place;
  };

  std::string name;  // Its label, or else its file.
  std::string test;
  std::string description;
  bool has_wrong_results = false;
  std::vector<Row> rows;
};

absl::StatusOr<SavedRun> ParseSavedRun(const Json& report, const std::string& file);
absl::StatusOr<SavedRun> ReadSavedRun(const std::string& file);

}  // namespace fusecomm::tools
