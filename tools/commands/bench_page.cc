#include "tools/commands/bench_page.h"

#include <algorithm>
#include <cmath>
#include <inja/inja.hpp>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "comm/core/text.h"
#include "tools/commands/axis.h"

extern "C" const char fusecomm_embedded_bench_page[];  // NOLINT

namespace fusecomm::tools {
namespace {

using nlohmann::json;
using Timing = SavedRun::Timing;

// The plot's place in a chart, as in the page.
constexpr double kLeft = 64, kRight = 556, kTop = 12, kBottom = 292;
constexpr size_t kMostDots = 64;

// By size. Several cycles give a size several timings.
using Curve = std::map<size_t, std::vector<Timing>>;

// The runs of one test, type, op and root.
struct Section {
  std::string title;
  std::set<size_t> sizes;
  std::map<std::pair<size_t, bool>, Curve> curves;  // By run, and whether it is in place.
};

Timing MedianOf(std::vector<Timing> timings) {
  std::ranges::sort(timings, {}, &Timing::time_us);
  return timings[timings.size() / 2];
}

std::string Figure(double value) {
  if (value >= 100) return WithCommas(static_cast<size_t>(std::llround(value)));
  return absl::StrFormat("%.3g", value);
}

// With as many decimals as its neighbours in a table.
std::string TableFigure(double value) {
  return value >= 100 ? Figure(value) : absl::StrFormat("%.*f", value >= 10 ? 1 : 2, value);
}

std::string Duration(double microseconds) {
  if (microseconds >= 1e6) return Figure(microseconds / 1e6) + " s";
  return microseconds >= 1e3 ? Figure(microseconds / 1e3) + " ms" : Figure(microseconds) + " µs";
}

// Maps [low, high] to [start, end].
struct Scale {
  double low, high, start, end;

  double At(double value) const {
    const double share = high > low ? (value - low) / (high - low) : 0.5;
    return std::round(10 * (start + share * (end - start))) / 10;
  }
};

double Octave(size_t bytes) { return bytes == 0 ? -1 : std::log2(bytes); }
double Decade(const Timing& timing) { return std::log10(std::max(timing.time_us, 1e-3)); }
double Bandwidth(const Timing& timing) { return timing.busbw_gbs; }

// Measured sizes, as many as there is room for.
json SizeTicks(const Section& section, const Scale& x) {
  constexpr double kLabelWidth = 56;
  json ticks = json::array();
  double last = -kLabelWidth;
  for (const size_t bytes : section.sizes) {
    if (x.At(Octave(bytes)) - last < kLabelWidth) continue;
    last = x.At(Octave(bytes));
    ticks.push_back({{"at", last}, {"text", FormatBytes(bytes)}});
  }
  return ticks;
}

json ChartOf(const Section& section, const std::vector<SavedRun>& runs, bool is_time) {
  const auto height = is_time ? Decade : Bandwidth;
  double low = INFINITY;
  double high = -INFINITY;
  for (const auto& [key, curve] : section.curves) {
    for (const auto& [bytes, timings] : curve) {
      low = std::min(low, height(MedianOf(timings)));
      high = std::max(high, height(MedianOf(timings)));
    }
  }
  if (!is_time && high == 0) return nullptr;  // A barrier moves nothing.
  const double tick = is_time ? 1 : TickOf(high, 6);
  low = is_time ? std::floor(low) : 0;
  const int ticks = std::max(static_cast<int>(std::ceil((high - low) / tick)), 1);
  const Scale y{low, low + ticks * tick, kBottom, kTop};
  const Scale x{Octave(*section.sizes.begin()), Octave(*section.sizes.rbegin()), kLeft + 12,
                kRight - 12};

  json chart = {{"title", is_time ? "Mean time of a call" : "Bus bandwidth, GB/s"},
                {"x_ticks", SizeTicks(section, x)}};
  for (int i = 0; i <= ticks; ++i) {
    const double value = low + i * tick;
    chart["y_ticks"].push_back(
        {{"at", y.At(value)}, {"text", is_time ? Duration(std::pow(10, value)) : Figure(value)}});
  }
  for (const auto& [key, curve] : section.curves) {
    const auto [run, in_place] = key;
    json line = {{"run", run}, {"in_place", in_place}, {"has_dots", curve.size() <= kMostDots}};
    for (const auto& [bytes, timings] : curve) {
      const Timing timing = MedianOf(timings);
      line["points"].push_back(
          {{"x", x.At(Octave(bytes))},
           {"y", y.At(height(timing))},
           {"text",
            absl::StrCat(runs[run].name, in_place ? ", in place, " : ", ", FormatBytes(bytes), ": ",
                         Duration(timing.time_us), ", ", Figure(timing.busbw_gbs), " GB/s")}});
    }
    chart["lines"].push_back(std::move(line));
  }
  return chart;
}

json SectionJson(const Section& section, const std::vector<SavedRun>& runs) {
  json result = {{"title", section.title}, {"has_in_place", false}};
  for (const bool is_time : {true, false}) {
    if (json chart = ChartOf(section, runs, is_time); !chart.is_null())
      result["charts"].push_back(std::move(chart));
  }
  for (const auto& [key, curve] : section.curves) {
    result["columns"].push_back({{"run", key.first}, {"in_place", key.second}});
    if (key.second) result["has_in_place"] = true;
  }
  for (const size_t bytes : section.sizes) {
    json row = {{"size", FormatBytes(bytes)}, {"bytes", WithCommas(bytes)}};
    for (const auto& [key, curve] : section.curves) {
      json& cell = row["cells"].emplace_back(json{{"time", ""}, {"p99", ""}});
      if (!curve.contains(bytes)) continue;
      const Timing timing = MedianOf(curve.at(bytes));
      cell = {{"time", TableFigure(timing.time_us)},
              {"p99", timing.p99_us ? TableFigure(*timing.p99_us) : ""}};
    }
    result["rows"].push_back(std::move(row));
  }
  return result;
}

std::vector<Section> SectionsOf(const std::vector<SavedRun>& runs) {
  std::vector<Section> sections;
  for (size_t run = 0; run < runs.size(); ++run) {
    for (const SavedRun::Row& row : runs[run].rows) {
      const std::string title = runs[run].test == "barrier"
                                    ? "barrier"
                                    : absl::StrCat(runs[run].test, " (", row.variant, ")");
      auto section = std::ranges::find(sections, title, &Section::title);
      if (section == sections.end()) section = sections.insert(section, {.title = title});
      section->sizes.insert(row.bytes);
      section->curves[{run, false}][row.bytes].push_back(row.out_of_place);
      if (row.in_place) section->curves[{run, true}][row.bytes].push_back(*row.in_place);
    }
  }
  return sections;
}

}  // namespace

std::string BenchPage(const std::vector<SavedRun>& runs) {
  json data;
  for (const SavedRun& run : runs) {
    data["runs"].push_back({{"name", run.name},
                            {"description", absl::StrCat(run.test, ", ", run.description)},
                            {"is_wrong", run.has_wrong_results}});
  }
  for (const Section& section : SectionsOf(runs))
    data["sections"].push_back(SectionJson(section, runs));
  inja::Environment environment;
  environment.set_html_autoescape(true);
  return environment.render(fusecomm_embedded_bench_page, data);
}

}  // namespace fusecomm::tools
