#include <sys/resource.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "comm/core/text.h"
#include "tools/commands/bench_file.h"
#include "tools/commands/bench_flags.h"
#include "tools/commands/bench_page.h"
#include "tools/commands/bench_table.h"
#include "tools/commands/sharp_report.h"

namespace fusecomm::tools {
namespace {

absl::Status WriteFile(const std::string& file, const std::string& text) {
  if (std::ofstream(file) << text << std::flush) return absl::OkStatus();
  return Invalid(ErrnoError("write " + file).message());
}

// Collective. The most that any rank has had resident so far.
size_t PeakMemoryBytes(const BenchmarkGroup& group) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<size_t>(group.Combine(static_cast<double>(usage.ru_maxrss), FUSECOMM_MAX)) *
         kKiB;
}

class BenchCommand final : public Command {
 public:
  void Declare(CLI::App& app) override { flags_.Declare(app); }

  Outcome Run() override {
    FUSECOMM_RETURN_IF_ERROR(flags_.Resolve());
    if (flags_.saved_files.size() + (flags_.test.empty() ? 0 : 1) > kMostDrawnRuns)
      return Invalid("--html draws up to ", kMostDrawnRuns, " runs");
    for (const std::string& file : flags_.saved_files) {
      FUSECOMM_ASSIGN_OR_RETURN(drawn_.emplace_back(), ReadSavedRun(file));
    }
    if (!flags_.test.empty()) return flags_.job.Run([this] { return RunRank(); });
    FUSECOMM_RETURN_IF_ERROR(WriteFile(flags_.html_file, BenchPage(drawn_)));
    return 0;
  }

 private:
  Outcome RunRank() {
    const BenchmarkGroup group = flags_.job.Join();
    FUSECOMM_RETURN_IF_ERROR(flags_.CheckFor(group.size(), group.info().local_size));
    if (flags_.memory_report != 0) startup_memory_ = PeakMemoryBytes(group);
    const bool prints_table = group.is_first() && !flags_.json;
    for (int64_t cycle = 0; cycle < flags_.cycles || flags_.cycles == 0; ++cycle) {
      for (const BenchSetting& setting : flags_.Settings(group.size())) {
        BenchRun run(group, setting);
        if (prints_table && timings_ == 0) PrintBenchHeader(flags_, group);
        for (const size_t bytes : flags_.sizes) {
          group.ShowProgress(absl::StrCat(flags_.test, ": ", bytes, " bytes"));
          const BenchRow row = run.Measure(bytes);
          group.ShowProgress("");
          Record(row);
          if (prints_table) PrintBenchRow(flags_, row);
        }
      }
    }
    if (flags_.memory_report != 0) peak_memory_ = PeakMemoryBytes(group);
    const Json report = Report(group);
    if (!group.is_first()) return 0;
    if (flags_.json) {
      PrintJson(report);
    } else {
      PrintFooter(group);
    }
    FUSECOMM_RETURN_IF_ERROR(Save(report));
    return wrong_ == 0 ? 0 : kExitFailure;
  }

  void Record(const BenchRow& row) {
    wrong_ += row.wrong();
    bandwidth_sum_ += row.out_of_place.busbw_gbs + (row.in_place ? row.in_place->busbw_gbs : 0);
    timings_ += row.in_place ? 2 : 1;
    if (flags_.cycles != 0) rows_.push_back(BenchRowJson(row));
  }

  // Collective.
  Json Report(const BenchmarkGroup& group) const {
    const double connections = group.Combine(
        static_cast<double>(cpp::Get(fusecomm_comm_get_info, group.comm()).connections),
        FUSECOMM_MAX);
    Json report = {{"format", kBenchFormat},
                   {"version", fusecomm_version()},
                   {"label", flags_.label.empty() ? Json() : Json(flags_.label)},
                   {"collective", flags_.test},
                   {"backend", group.backend()},
                   {"ranks", group.size()},
                   {"hosts", group.info().hosts},
                   {"memory", flags_.memory_name()},
                   {"in_offset", flags_.setting.in_offset},
                   {"out_offset", flags_.setting.out_offset},
                   {"unalign", flags_.setting.skipped_elements},
                   {"iterations", flags_.setting.iterations},
                   {"cpu_time", flags_.cpu_time != 0},
                   {"startup_ms", group.startup_ms()},
                   {"most_connections", static_cast<int>(connections)},
                   {"sharp", SharpJson(group.comm())},
                   {"rows", rows_}};
    if (flags_.memory_report != 0)
      report["resident_bytes"] = {{"after_startup", startup_memory_}, {"peak", peak_memory_}};
    return report;
  }

  void PrintFooter(const BenchmarkGroup& group) const {
    absl::PrintF("%s", SharpLine(group.comm(), "# "));
    absl::PrintF("# Out of bounds values : %d %s\n# Avg bus bandwidth    : %g\n", wrong_,
                 wrong_ == 0 ? "OK" : "FAILED", bandwidth_sum_ / static_cast<double>(timings_));
    if (flags_.memory_report != 0) {
      absl::PrintF("# Host memory of a rank: %s after start-up, %s at the peak\n",
                   FormatBytes(startup_memory_), FormatBytes(peak_memory_));
    }
    absl::PrintF("#\n# Collective test concluded: %s\n", flags_.test);
  }

  absl::Status Save(const Json& report) {
    if (!flags_.json_file.empty()) {
      FUSECOMM_RETURN_IF_ERROR(WriteFile(
          flags_.json_file, report.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"));
    }
    if (flags_.html_file.empty()) return absl::OkStatus();
    FUSECOMM_ASSIGN_OR_RETURN(drawn_.emplace_back(), ParseSavedRun(report, "This run"));
    return WriteFile(flags_.html_file, BenchPage(drawn_));
  }

  BenchFlags flags_;
  std::vector<SavedRun> drawn_;
  Json rows_ = Json::array();
  size_t wrong_ = 0;
  double bandwidth_sum_ = 0;
  size_t timings_ = 0;
  size_t startup_memory_ = 0;
  size_t peak_memory_ = 0;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace fusecomm::tools
