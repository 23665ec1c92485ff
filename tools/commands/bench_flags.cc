#include "tools/commands/bench_flags.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "comm/bootstrap/launcher.h"
#include "comm/core/call.h"
#include "tools/input/values.h"
#include "tools/measure/buffers.h"

namespace fusecomm::tools {
namespace {

constexpr int kMostRepeats = 100'000'000;
constexpr size_t kMostSizes = 100'000;

// "all", or one value.
template <typename Value, typename Parse>
auto OneOrAll(std::vector<Value>& values, Value last, Parse parse) {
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

absl::StatusOr<Op> ParseOpOfNcclTests(std::string_view text) {
  if (absl::EqualsIgnoreCase(text, "mulsum"))
    return Invalid("mulsum gives each rank a factor of its own, which fusecomm lacks; use avg");
  return ParseOp(text);
}

void AddOnlyZero(CLI::App& app, const std::string& names, const std::string& reason) {
  AddParsed(app, names, "0", "Only 0: " + reason, [reason](const std::string& text) {
    return text == "0" ? absl::OkStatus() : Invalid("only 0 has a meaning here: ", reason);
  });
}

}  // namespace

void BenchFlags::Declare(CLI::App& app) {
  app.add_option("test", saved_files,
                 "One of " + CollectiveNames() + ". With --html, then or instead: saved runs")
      ->type_name("NAME");
  job.Declare(app);
  AddInteger(app, "-g,--ngpus", gpus_, 1, kMaxLaunchedRanks, "The same as --ranks");
  AddInteger(app, "-t,--nthreads", threads_, 1, kMaxLaunchedRanks,
             "Multiplies -g; each rank is a process");
  DeclareWork(app);
  DeclareBuffers(app);
  DeclareOutput(app);
  DeclareWithoutEffect(app);
}

void BenchFlags::DeclareWork(CLI::App& app) {
  AddBytes(app, "-b,--minbytes", min_bytes_, "The first size (default: 32M)");
  AddBytes(app, "-e,--maxbytes", setting.max_bytes, "The last size (default: 32M)");
  AddBytes(app, "-i,--stepbytes", step_bytes_, "What each size adds (default: 1M)");
  AddInteger(app, "-f,--stepfactor", step_factor_, 1, 1 << 30,
             "What each size is multiplied by instead, if over 1");
  AddInteger(app, "-n,--iters", setting.iterations, 1, kMostRepeats,
             "Timed iterations (default: 20)");
  AddInteger(app, "-w,--warmup_iters", setting.warmups, 0, kMostRepeats,
             "Iterations before them (default: 1)");
  AddInteger(app, "-m,--agg_iters", setting.aggregated, 1, 100'000,
             "Calls in an iteration, in flight at once (default: 1)");
  AddInteger(app, "-N,--run_cycles", cycles, 0, kMostRepeats,
             "Times to run all sizes, or 0 for no end (default: 1)");
  AddInteger(app, "-c,--check", setting.checks, 0, kMostRepeats, "Checked calls (default: 1)");
  AddParsed(app, "-o,--op", "OP|all", "sum (default), avg, min, max, prod, and, or, xor",
            OneOrAll(ops_, Op::kXor, ParseOpOfNcclTests));
  AddParsed(app, "-d,--datatype", "DTYPE|all", "Default: float32",
            OneOrAll(dtypes_, DType::kInt64, ParseDType));
  AddParsed(app, "-r,--root", "N|all", "Default: 0", [this](const std::string& text) {
    all_roots_ = absl::EqualsIgnoreCase(text, "all") || text == "-1";
    if (all_roots_ || (absl::SimpleAtoi(text, &setting.root) && setting.root >= 0))
      return absl::OkStatus();
    return Invalid("'", text, "' is neither a rank nor 'all'");
  });
  AddInteger(app, "-z,--blocking", setting.blocking, 0, 3,
             "After each call, wait and meet (1) or only wait (2); or meet, untimed, after each "
             "iteration (3)");
  AddInteger(app, "-W,--window", setting.window, 1, 100'000,
             "Messages in flight in the test 'bandwidth' (default: 64)");
  app.add_flag("--overlap", setting.measures_overlap,
               "Also measure how much of a call hides behind compute");
}

void BenchFlags::DeclareBuffers(CLI::App& app) {
  AddParsed(app, "--memory", "user|bucket|0|1",
            "malloc's memory (default), or that of fusecomm_alloc; a number is as for -M",
            [this](const std::string& text) {
              if (text == "0" || text == "1") {
                memory_report = text == "1" ? 1 : 0;
                return absl::OkStatus();
              }
              setting.bucket_memory = absl::EqualsIgnoreCase(text, "bucket");
              return setting.bucket_memory || absl::EqualsIgnoreCase(text, "user")
                         ? absl::OkStatus()
                         : Invalid("'", text, "' is not one of user, bucket, 0, 1");
            });
  AddInteger(app, "-R,--local_register", registration_, 0, 2, "1 and 2 are --memory bucket");
  AddParsed(app, "--offset", "IN[,OUT]",
            "Bytes from the start of a page to the input and the output (default: 16 in user "
            "memory, as from malloc, and otherwise 0)",
            [this](const std::string& text) {
              const std::vector<std::string> words = absl::StrSplit(text, ',');
              auto& [in, out] = offsets_.emplace();
              if (words.size() <= 2 && absl::SimpleAtoi(words.front(), &in) &&
                  absl::SimpleAtoi(words.back(), &out) && std::max(in, out) < kBenchPageBytes)
                return absl::OkStatus();
              return Invalid("'", text, "' is not one or two numbers below ", kBenchPageBytes);
            });
  AddInteger(app, "-u,--unalign", setting.skipped_elements, 0, 1 << 20,
             "Move both buffers on by this many elements");
}

void BenchFlags::DeclareOutput(CLI::App& app) {
  AddInteger(app, "-a,--average", setting.average, 0, 3,
             "Report rank 0's time (0), the mean (1, default), least (2) or most (3)");
  app.add_flag("--percentiles", percentiles, "Add the median and the 99th percentile");
  AddInteger(app, "-I,--per_iter_timing", per_iteration, 0, 1,
             "1 adds the least, most, 99th percentile and variation of the iterations");
  AddInteger(app, "-K,--per_iter_skip", setting.skipped, 0, kMostRepeats,
             "Iterations that those two leave out");
  AddInteger(app, "-C,--report_cputime", cpu_time, 0, 1,
             "1 leaves out the wait for calls in flight");
  AddInteger(app, "-S,--report_timestamps", timestamps, 0, 1, "1 ends each line with the time");
  AddInteger(app, "-M", memory_report, 0, 1, "1 reports the host memory that a rank takes");
  app.add_option("-J,--output_file", json_file, "Also save the run in this file, as JSON")
      ->type_name("FILE");
  app.add_option("--label", label, "The run's name in the JSON, and so on a page")
      ->type_name("TEXT");
  app.add_option("--html", html_file, "Draw time and bandwidth by size in this page")
      ->type_name("FILE");
  DeclareJson(app, json);
}

void BenchFlags::DeclareWithoutEffect(CLI::App& app) {
  AddInteger(app, "-p,--parallel_init", ignored_, 0, 1,
             "No effect: ranks are processes, so they always start in parallel");
  AddInteger(app, "-y,--stream_null", ignored_, 0, 1,
             "No effect: buffers on a GPU are always on the default stream");
  AddInteger(app, "-V,--device_cta_count", ignored_, 1, 128, "No effect, since -D is 0");
  AddOnlyZero(app, "-D,--device_implementation",
              "the others select kernels of nccl-tests itself, which do not call fusecomm");
  AddOnlyZero(app, "-G,--cudagraph",
              "a replayed graph runs NCCL's kernels without fusecomm, so nccl-tests times that");
  AddOnlyZero(app, "-x,--cta_policy",
              "the policy is NCCL's own; set NCCL_CTA_POLICY for --device cuda");
}

absl::Status BenchFlags::Resolve() {
  FUSECOMM_RETURN_IF_ERROR(ResolveFiles());
  if (test.empty()) return absl::OkStatus();
  FUSECOMM_RETURN_IF_ERROR(ResolveRanks());
  example_ = setting.make({.size = 2, .window = 1}, 0);
  if (example_.is_round_trip && (setting.aggregated > 1 || setting.measures_overlap))
    return Invalid("the test '", test, "' waits for a reply, so it takes neither -m nor --overlap");
  if (setting.skipped >= setting.iterations)
    return Invalid("-K ", setting.skipped, " would leave none of the ", setting.iterations,
                   " iterations");
  if (cycles == 0 && (json || !json_file.empty() || !html_file.empty()))
    return Invalid("-N 0 never ends, so it cannot give --json, -J or --html");

  setting.memory = job.memory;
  setting.bucket_memory |= registration_ != 0;
  setting.wants_percentiles = percentiles || per_iteration != 0;
  setting.times_only_starting = cpu_time != 0;
  const size_t usual = memory_name() == "user" ? kMallocOffset : 0;
  std::tie(setting.in_offset, setting.out_offset) = offsets_.value_or(std::pair(usual, usual));
  FUSECOMM_RETURN_IF_ERROR(ListSizes());
  FUSECOMM_RETURN_IF_ERROR(ListReductions());
  if (job.ranks > 0) FUSECOMM_RETURN_IF_ERROR(CheckFor(job.ranks, job.ranks));
  for (const std::string& file : {json_file, html_file}) {
    if (!file.empty() && !std::ofstream(file, std::ios::app))
      return Invalid(ErrnoError("write " + file).message());
  }
  return absl::OkStatus();
}

absl::Status BenchFlags::ResolveFiles() {
  if (saved_files.empty())
    return Invalid("name a test (", CollectiveNames(), "), or give --html PAGE and saved runs");
  setting.make = FindCollectiveCase(saved_files[0]);
  if (setting.make != nullptr) {
    test = saved_files[0];
    saved_files.erase(saved_files.begin());
  } else if (html_file.empty() || job.ranks > 0) {
    return Invalid("there is no collective '", saved_files[0], "'; use one of ", CollectiveNames());
  } else if (json || !json_file.empty() || !label.empty()) {
    return Invalid("--json, -J and --label need a test to run");
  }
  if (html_file.empty()) {
    if (saved_files.empty()) return absl::OkStatus();
    return Invalid("'", saved_files[0], "' was not expected; only --html takes saved runs");
  }
  const auto is_the_page = [this](const std::string& file) {
    std::error_code absent;
    return file == html_file || std::filesystem::equivalent(file, html_file, absent);
  };
  if (absl::EndsWithIgnoreCase(html_file, ".json") || is_the_page(json_file) ||
      std::ranges::any_of(saved_files, is_the_page))
    return Invalid("--html would overwrite '", html_file, "'; the page's name comes first");
  return absl::OkStatus();
}

absl::Status BenchFlags::ResolveRanks() {
  const int ranks = gpus_ * threads_;
  if (ranks == 1 || ranks == job.ranks) return absl::OkStatus();
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<RankInfo> launched, RankInfoFromEnvironment());
  if (launched || job.ranks > 0)
    return Invalid(
        "a process is one rank here, so -g and -t must be 1 beside a launcher or --ranks");
  if (ranks > kMaxLaunchedRanks)
    return Invalid("-g times -t is over ", kMaxLaunchedRanks, " ranks");
  job.ranks = ranks;
  return absl::OkStatus();
}

absl::Status BenchFlags::ListSizes() {
  if (min_bytes_ > setting.max_bytes)
    return Invalid("-b (", min_bytes_, " bytes) is larger than -e (", setting.max_bytes, " bytes)");
  if (setting.make == FindCollectiveCase("barrier")) min_bytes_ = setting.max_bytes = 0;
  for (size_t bytes = min_bytes_; sizes.size() < kMostSizes;) {
    sizes.push_back(bytes);
    const __uint128_t next = step_factor_ > 1
                                 ? std::max<__uint128_t>(__uint128_t{bytes} * step_factor_, 1)
                                 : bytes + step_bytes_;
    if (next > setting.max_bytes || bytes == setting.max_bytes) return absl::OkStatus();
    bytes = static_cast<size_t>(next);
  }
  return Invalid("that would be over ", kMostSizes, " sizes; raise -i, or use -f");
}

// Of "all", those that go together.
absl::Status BenchFlags::ListReductions() {
  if (!example_.reduces) ops_ = {Op::kSum};
  absl::Status refusal;
  for (const DType dtype : dtypes_) {
    if (dtype == DType::kBool || IsComplex(dtype))
      return Invalid("this command has no test data of ", Name(dtype));
    for (const Op op : ops_) {
      const absl::Status status =
          example_.reduces ? ValidateReduction(dtype, op, 1) : absl::OkStatus();
      if (status.ok()) reductions_.emplace_back(dtype, op);
      refusal.Update(status);
    }
  }
  return reductions_.empty() ? refusal : absl::OkStatus();
}

absl::Status BenchFlags::CheckFor(int ranks, int local_ranks) const {
  if (setting.root >= ranks)
    return Invalid("the root ", setting.root, " is not a rank from 0 to ", ranks - 1);
  if (example_.is_round_trip && ranks != 2)
    return Invalid("the test '", test, "' takes 2 ranks, not ", ranks);
  if (job.memory == FUSECOMM_HOST) RequireHostMemory(2 * setting.buffer_bytes(), local_ranks);
  return absl::OkStatus();
}

std::vector<BenchSetting> BenchFlags::Settings(int ranks) const {
  std::vector<BenchSetting> settings;
  for (const auto& reduction : reductions_) {
    for (int root = 0; root < (all_roots_ && example_.has_root ? ranks : 1); ++root) {
      BenchSetting& each = settings.emplace_back(setting);
      std::tie(each.dtype, each.op) = reduction;
      if (all_roots_) each.root = root;
    }
  }
  return settings;
}

std::string_view BenchFlags::memory_name() const {
  return job.memory == FUSECOMM_DEVICE ? "device" : setting.bucket_memory ? "bucket" : "user";
}

}  // namespace fusecomm::tools
