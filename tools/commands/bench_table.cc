#include "tools/commands/bench_table.h"

#include <array>
#include <ctime>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace fusecomm::tools {
namespace {

struct Cell {
  std::string_view title;
  std::string_view unit;
  int width;
  std::string text;
};

struct CellGroup {
  std::string_view title;
  std::vector<Cell> cells;
};

Cell Number(std::string_view title, std::string_view unit, int width, std::optional<double> value) {
  return {title, unit, width, value ? absl::StrFormat("%.2f", *value) : "N/A"};
}

Cell Microseconds(std::string_view title, const std::optional<BenchTiming>& timing,
                  double Percentiles::* field) {
  const bool is_known = timing && timing->percentiles;
  return Number(title, "(us)", 9,
                is_known ? std::optional(*timing->percentiles.*field) : std::nullopt);
}

std::vector<Cell> TimingCells(const BenchFlags& flags, const std::optional<BenchTiming>& timing) {
  const auto value = [&](double BenchTiming::* field) {
    return timing ? std::optional(*timing.*field) : std::nullopt;
  };
  std::vector<Cell> cells = {
      Number(flags.cpu_time != 0 ? "cputime" : "time", "(us)", 9, value(&BenchTiming::time_us)),
      Number("algbw", "(GB/s)", 6, value(&BenchTiming::algbw_gbs)),
      Number("busbw", "(GB/s)", 6, value(&BenchTiming::busbw_gbs)),
      {"#wrong", "", 6, timing && timing->wrong ? absl::StrCat(*timing->wrong) : "N/A"}};
  if (flags.per_iteration == 0) return cells;
  std::optional<double> variation;
  if (timing && timing->percentiles) variation = 100 * timing->percentiles->variation;
  cells.insert(cells.end(), {Microseconds("i_min", timing, &Percentiles::least),
                             Microseconds("i_max", timing, &Percentiles::most),
                             Microseconds("i_p99", timing, &Percentiles::p99),
                             Number("i_cv%", "", 6, variation)});
  return cells;
}

std::vector<Cell> PercentileCells(const std::optional<BenchTiming>& timing) {
  return {Microseconds("median", timing, &Percentiles::median),
          Microseconds("p99", timing, &Percentiles::p99)};
}

std::string LocalTime() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", localtime_r(&now, &parts));
  return text.data();
}

std::vector<CellGroup> CellsOf(const BenchFlags& flags, const BenchRow& row) {
  std::vector<CellGroup> groups = {{"",
                                    {{"size", "(B)", 10, absl::StrCat(row.bytes)},
                                     {"count", "(elements)", 12, absl::StrCat(row.test_case.count)},
                                     {"type", "", 8, std::string(row.type)},
                                     {"redop", "", 6, std::string(row.redop)},
                                     {"root", "", 6, absl::StrCat(row.root)}}},
                                   {"out-of-place", TimingCells(flags, row.out_of_place)},
                                   {"in-place", TimingCells(flags, row.in_place)}};
  if (flags.percentiles) {
    groups.push_back({"out-of-place", PercentileCells(row.out_of_place)});
    groups.push_back({"in-place", PercentileCells(row.in_place)});
  }
  if (flags.setting.measures_overlap) {
    const Overlap overlap = row.overlap.value_or(Overlap{1, 1, 1});
    groups.push_back({"overlap",
                      {Number("call", "(us)", 9, overlap.call_us),
                       Number("compute", "(us)", 9, overlap.compute_us),
                       Number("both", "(us)", 9, overlap.both_us),
                       Number("hidden", "(%)", 6, 100 * overlap.hidden_share())}});
  }
  if (flags.timestamps != 0) groups.push_back({"", {{"timestamp", "", 19, LocalTime()}}});
  return groups;
}

template <typename Text>
std::string LineOf(const std::vector<CellGroup>& groups, Text Cell::* field) {
  std::string line;
  for (const CellGroup& group : groups) {
    for (const Cell& cell : group.cells)
      absl::StrAppendFormat(&line, "  %*s", cell.width, cell.*field);
  }
  return line;
}

}  // namespace

void PrintBenchHeader(const BenchFlags& flags, const BenchmarkGroup& group) {
  const BenchSetting& setting = flags.setting;
  absl::PrintF(
      "# fusecomm %s: %s, %d ranks on %d %s over %s, %s memory at offsets %d and %d; %d warm-up "
      "and %d timed iterations\n#\n",
      fusecomm_version(), flags.test, group.size(), group.info().hosts,
      group.info().hosts == 1 ? "host" : "hosts", group.backend(), flags.memory_name(),
      setting.in_offset, setting.out_offset, setting.warmups, setting.iterations);
  const std::vector<CellGroup> groups = CellsOf(flags, {});
  std::string titles;
  for (const CellGroup& each : groups) {
    const auto width = static_cast<int>(LineOf({each}, &Cell::title).size());
    const int end = (width + 4 + static_cast<int>(each.title.size())) / 2;
    absl::StrAppendFormat(&titles, "%*s%*s", end, each.title, width - end, "");
  }
  for (const std::string& line :
       {titles, LineOf(groups, &Cell::title), LineOf(groups, &Cell::unit)})
    absl::PrintF("#%s\n", absl::StripTrailingAsciiWhitespace(std::string_view(line).substr(1)));
}

void PrintBenchRow(const BenchFlags& flags, const BenchRow& row) {
  absl::PrintF("%s\n", LineOf(CellsOf(flags, row), &Cell::text));
  std::fflush(stdout);
}

}  // namespace fusecomm::tools
