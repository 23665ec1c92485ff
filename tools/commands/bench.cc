#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "comm/core/call.h"
#include "tools/commands/command.h"
#include "tools/commands/sharp_report.h"
#include "tools/input/values.h"
#include "tools/measure/bench_run.h"
#include "tools/measure/buffers.h"

namespace fusecomm::tools {
namespace {

constexpr int kMostRepeats = 100'000'000;
constexpr size_t kMostSizes = 100'000;

std::string Columns(const std::optional<BenchTiming>& timing) {
  if (!timing) return absl::StrFormat("  %9s  %6s  %6s  %6s", "N/A", "N/A", "N/A", "N/A");
  return absl::StrFormat("  %9.2f  %6.2f  %6.2f  %6s", timing->time_us, timing->algbw_gbs,
                         timing->busbw_gbs, timing->wrong ? absl::StrCat(*timing->wrong) : "N/A");
}

Json ToJson(const BenchTiming& timing) {
  return {{"time_us", timing.time_us},
          {"algbw_gbs", timing.algbw_gbs},
          {"busbw_gbs", timing.busbw_gbs},
          {"wrong", timing.wrong ? Json(*timing.wrong) : Json()}};
}

// "all", or one value.
template <typename Value>
auto OneOrAll(std::vector<Value>& values, Value last,
              absl::StatusOr<Value> (*parse)(std::string_view)) {
  return [&values, last, parse](const std::string& text) {
    values.clear();
    if (absl::EqualsIgnoreCase(text, "all")) {
      for (int i = 0; i <= static_cast<int>(last); ++i) values.push_back(static_cast<Value>(i));
      return absl::OkStatus();
    }
    FUSECOMM_ASSIGN_OR_RETURN(values.emplace_back(), parse(text));
    return absl::OkStatus();
  };
}

class BenchCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    app.add_option("collective", collective_, CollectiveNames())->type_name("NAME")->required();
    job_.Declare(app);
    AddBytes(app, "-b,--minbytes", min_bytes_, "The first size (default: 32M)");
    AddBytes(app, "-e,--maxbytes", setting_.max_bytes, "The last size (default: 32M)");
    AddBytes(app, "-i,--stepbytes", step_bytes_, "What each size adds (default: 1M)");
    AddInteger(app, "-f,--stepfactor", step_factor_, 1, 1 << 30,
               "What each size is multiplied by instead, if over 1");
    AddInteger(app, "-n,--iters", setting_.iterations, 1, kMostRepeats,
               "Timed calls (default: 20)");
    AddInteger(app, "-w,--warmup_iters", setting_.warmups, 0, kMostRepeats,
               "Calls before them (default: 1)");
    AddInteger(app, "-m,--agg_iters", setting_.aggregated, 1, 100'000,
               "Calls in flight at once (default: 1)");
    AddInteger(app, "-N,--run_cycles", cycles_, 1, kMostRepeats,
               "Times to run all sizes (default: 1)");
    AddInteger(app, "-c,--check", setting_.checks, 0, kMostRepeats, "Checked calls (default: 1)");
    AddParsed(app, "-o,--op", "OP|all", "sum (default), avg, min, max, prod, and, or, xor",
              OneOrAll(ops_, Op::kXor, ParseOp));
    AddParsed(app, "-d,--datatype", "DTYPE|all", "Default: float32",
              OneOrAll(dtypes_, DType::kInt64, ParseDType));
    AddInteger(app, "-r,--root", setting_.root, 0, 1 << 30, "Default: 0");
    AddInteger(app, "-a,--average", setting_.average, 0, 3,
               "Report rank 0's time (0), the mean (1, default), least (2) or most (3)");
    AddChoice(app, "--memory", bucket_memory_, {"user", "bucket"},
              "Ordinary memory (default), or that of fusecomm_alloc");
    AddInteger(app, "-R,--local_register", bucket_memory_, 0, 1, "1 is --memory bucket");
    AddInteger(app, "-z,--blocking", ignored_, 0, 1,
               "Accepted for nccl-tests' sake: calls on the host always block, and on a GPU never");
    AddInteger(app, "-g,--ngpus", ignored_, 1, 1, "Only 1: a rank is a process");
    AddInteger(app, "-t,--nthreads", ignored_, 1, 1, "Only 1: a rank is a process");
    app.add_option("-J,--output_file", json_file_, "Also write the JSON to this file")
        ->type_name("FILE");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    setting_.make = FindCollectiveCase(collective_);
    if (setting_.make == nullptr)
      return Invalid("there is no collective '", collective_, "'; use one of ", CollectiveNames());
    setting_.memory = job_.memory;
    setting_.bucket_memory = bucket_memory_ != 0;
    FUSECOMM_RETURN_IF_ERROR(ListSizes());
    FUSECOMM_RETURN_IF_ERROR(ListCases());
    if (!json_file_.empty() && !std::ofstream(json_file_, std::ios::app)) {
      return Invalid(ErrnoError("write " + json_file_).message());
    }
    if (job_.ranks > 0) FUSECOMM_RETURN_IF_ERROR(CheckFor(job_.ranks, job_.ranks));
    return job_.Run([this] { return RunRank(); });
  }

 private:
  absl::Status ListSizes() {
    if (min_bytes_ > setting_.max_bytes)
      return Invalid("-b (", min_bytes_, " bytes) is larger than -e (", setting_.max_bytes,
                     " bytes)");
    if (setting_.make == FindCollectiveCase("barrier")) min_bytes_ = setting_.max_bytes = 0;
    for (size_t bytes = min_bytes_; sizes_.size() < kMostSizes;) {
      sizes_.push_back(bytes);
      const __uint128_t next = step_factor_ > 1
                                   ? std::max<__uint128_t>(__uint128_t{bytes} * step_factor_, 1)
                                   : bytes + step_bytes_;
      if (next > setting_.max_bytes || bytes == setting_.max_bytes) return absl::OkStatus();
      bytes = static_cast<size_t>(next);
    }
    return Invalid("that would be over ", kMostSizes, " sizes; raise -i, or use -f");
  }

  // Of "all", those that go together.
  absl::Status ListCases() {
    absl::Status refusal;
    for (const DType dtype : dtypes_) {
      for (const Op op : ops_) {
        absl::Status status = RequireArithmetic(dtype, "by this command");
        status.Update(ValidateReduction(dtype, op, 1));
        if (status.ok()) cases_.emplace_back(dtype, op);
        refusal.Update(status);
      }
    }
    return cases_.empty() ? refusal : absl::OkStatus();
  }

  absl::Status CheckFor(int ranks, int local_ranks) const {
    if (setting_.root >= ranks)
      return Invalid("the root ", setting_.root, " is not a rank from 0 to ", ranks - 1);
    if (job_.memory == FUSECOMM_HOST) RequireHostMemory(2 * setting_.buffer_bytes(), local_ranks);
    return absl::OkStatus();
  }

  Outcome RunRank() {
    const BenchmarkGroup group = job_.Join();
    FUSECOMM_RETURN_IF_ERROR(CheckFor(group.size(), group.info().local_size));
    const std::string backend = group.backend();
    const bool prints_table = group.is_first() && !json_;
    for (int cycle = 0; cycle < cycles_; ++cycle) {
      for (const auto& dtype_and_op : cases_) {
        std::tie(setting_.dtype, setting_.op) = dtype_and_op;
        BenchRun run(group, setting_);
        if (prints_table && rows_.empty()) PrintHeader(group, backend);
        for (const size_t bytes : sizes_) {
          group.ShowProgress(absl::StrCat(collective_, ": ", bytes, " bytes"));
          const BenchRow row = run.Measure(bytes);
          group.ShowProgress("");
          Record(row, prints_table);
        }
      }
    }
    const double connections = group.Combine(
        static_cast<double>(cpp::Get(fusecomm_comm_get_info, group.comm()).connections),
        FUSECOMM_MAX);
    if (!group.is_first()) return 0;
    const Json report = {{"collective", collective_},
                         {"backend", backend},
                         {"ranks", group.size()},
                         {"hosts", group.info().hosts},
                         {"startup_ms", group.startup_ms()},
                         {"most_connections", static_cast<int>(connections)},
                         {"sharp", SharpJson(group.comm())},
                         {"rows", rows_}};
    if (!json_file_.empty()) std::ofstream(json_file_) << report << "\n";
    if (json_) {
      PrintJson(report);
    } else {
      absl::PrintF("%s", SharpLine(group.comm(), "# "));
      absl::PrintF(
          "# Out of bounds values : %d %s\n# Avg bus bandwidth    : %g\n#\n# Collective test "
          "concluded: %s\n",
          wrong_, wrong_ == 0 ? "OK" : "FAILED", bandwidth_sum_ / timings_, collective_);
    }
    return wrong_ == 0 ? 0 : kExitFailure;
  }

  void PrintHeader(const BenchmarkGroup& group, const std::string& backend) const {
    absl::PrintF(
        "# fusecomm %s: %s, %d ranks on %d %s over %s, %s memory; %d warm-up and %d timed "
        "calls\n#\n",
        fusecomm_version(), collective_, group.size(), group.info().hosts,
        group.info().hosts == 1 ? "host" : "hosts", backend,
        job_.memory == FUSECOMM_DEVICE ? "device"
        : setting_.bucket_memory       ? "bucket"
                                       : "user",
        setting_.warmups, setting_.iterations);
    absl::PrintF("#%76s%35s\n", "out-of-place", "in-place");
    const auto line = [](const char* size, const char* count, const char* type, const char* op,
                         const char* root, const std::string& timing) {
      absl::PrintF("#%11s  %12s  %8s  %6s  %6s%s%s\n", size, count, type, op, root, timing, timing);
    };
    line("size", "count", "type", "redop", "root", "       time   algbw   busbw  #wrong");
    line("(B)", "(elements)", "", "", "", "       (us)  (GB/s)  (GB/s)        ");
  }

  void Record(const BenchRow& row, bool print) {
    const std::string_view op = row.test_case.reduces ? Name(setting_.op) : "none";
    const int root = row.test_case.has_root ? setting_.root : -1;
    Json entry = {{"bytes", row.bytes},
                  {"count", row.test_case.count},
                  {"type", Name(setting_.dtype)},
                  {"redop", op},
                  {"root", root}};
    entry.update(ToJson(row.out_of_place));
    entry["in_place"] = row.in_place ? ToJson(*row.in_place) : Json();
    const size_t wrong_before = wrong_;
    for (const std::optional<BenchTiming>& timing :
         {std::optional(row.out_of_place), row.in_place}) {
      if (!timing) continue;
      wrong_ += timing->wrong.value_or(0);
      bandwidth_sum_ += timing->busbw_gbs;
      ++timings_;
    }
    if (row.out_of_place.wrong) entry["wrong"] = wrong_ - wrong_before;  // In place too.
    rows_.push_back(std::move(entry));
    if (!print) return;
    absl::PrintF("%12d  %12d  %8s  %6s  %6d%s%s\n", row.bytes, row.test_case.count,
                 Name(setting_.dtype), op, root, Columns(row.out_of_place), Columns(row.in_place));
    std::fflush(stdout);
  }

  std::string collective_;
  JobFlags job_;
  BenchSetting setting_{.max_bytes = 32 * kMiB};
  size_t min_bytes_ = 32 * kMiB;
  size_t step_bytes_ = kMiB;
  int step_factor_ = 1;
  int cycles_ = 1;
  std::vector<Op> ops_ = {Op::kSum};
  std::vector<DType> dtypes_ = {DType::kFloat32};
  int bucket_memory_ = 0;
  int ignored_ = 0;
  std::string json_file_;
  bool json_ = false;

  std::vector<size_t> sizes_;
  std::vector<std::pair<DType, Op>> cases_;
  Json rows_ = Json::array();
  size_t wrong_ = 0;
  double bandwidth_sum_ = 0;
  int timings_ = 0;
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace fusecomm::tools
