#include "tools/commands/pipeline_page.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_format.h"

namespace fusecomm::tools {
namespace {

using absl::StrAppendFormat;
using namespace pipeline;

constexpr int64_t kMostDrawnSteps = 20'000;
constexpr int kMostPoints = 12;

constexpr const char* kStyle =
    R"(body{font:15px/1.45 system-ui,sans-serif;color:#1d2430;background:#fff;max-width:1200px;margin:24px auto;padding:0 16px}
h1{font-size:22px;margin:0}h2{font-size:17px;margin:22px 0 4px}p{margin:4px 0}svg{width:100%;display:block}
text{font-size:12px;fill:#1d2430}.mid{text-anchor:middle}.end{text-anchor:end}.on-dark{fill:#fff}
.charts{display:grid;grid-template-columns:repeat(auto-fit,minmax(340px,1fr));gap:0 28px}
i{display:inline-block;width:12px;height:12px;margin:0 5px 0 14px;vertical-align:-1px}i:first-child{margin-left:0})";
constexpr const char* kTransferColour = "#e8590c";
constexpr std::array kModeColours = {kTransferColour, "#1864ab"};
constexpr std::array kModeNames = {"Overlap off", "Overlap on"};

// Blue forward and green backward; later chunks are darker.
int LightnessOf(int chunk, int chunks) { return chunks == 1 ? 80 : 82 - 46 * chunk / (chunks - 1); }
std::string ColourOf(bool forward, int lightness) {
  return absl::StrFormat("hsl(%d 55%% %d%%)", forward ? 210 : 140, lightness);
}

// 1, 2 or 5 times a power of ten, that cuts `length` into about `count` pieces.
double TickOf(double length, int count) {
  const double rough = std::max(length, 1e-9) / count;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  return power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
}

void DrawTimeline(std::string& page, const Program& program, const Timeline& timeline,
                  double longest) {
  constexpr double kLeft = 52;
  constexpr double kWidth = 1130;
  constexpr int kRow = 40;
  const Schedule& schedule = program.schedule;
  const double scale = kWidth / std::max(longest, 1e-9);
  const int height = kRow * schedule.shape().stages;
  StrAppendFormat(&page,
                  "<svg viewBox='0 0 1200 %d' role='img' aria-label='The timeline of each rank'>\n",
                  height + 20);
  for (int tick = 0; tick * TickOf(longest, 12) <= longest; ++tick) {
    const double at = tick * TickOf(longest, 12);
    StrAppendFormat(&page, "<text class='mid' x='%.1f' y='%d'>%g ms</text>", kLeft + at * scale,
                    height + 14, at);
  }
  for (int rank = 0; rank < schedule.shape().stages; ++rank) {
    const int top = rank * kRow + 2;
    StrAppendFormat(&page,
                    "<text y='%d'>rank %d</text><rect x='%g' y='%d' width='%.2f' height='24' "
                    "fill='#e9ecef'/>\n",
                    top + 16, rank, kLeft, top, timeline.length * scale);
    for (size_t i = 0; i < timeline.steps[rank].size(); ++i) {
      const Step& step = program.ranks[rank].steps[i];
      const auto [start, end] = timeline.steps[rank][i];
      const int lightness = LightnessOf(schedule.ChunkOf(step), schedule.shape().chunks);
      const double width = (end - start) * scale;
      StrAppendFormat(
          &page,
          "<rect x='%.2f' y='%d' width='%.2f' height='24' fill='%s' stroke='#fff' "
          "stroke-width='%.2f'><title>%s, micro-batch %d, chunk %d: %g to %g ms</title></rect>",
          kLeft + start * scale, top, width, ColourOf(step.forward, lightness),
          std::min(1.0, width / 8), step.forward ? "Forward" : "Backward", step.micro_batch,
          schedule.ChunkOf(step), start, end);
      if (width > (step.micro_batch < 10 ? 9 : 16)) {
        StrAppendFormat(&page, "<text class='mid%s' x='%.1f' y='%d'>%d</text>",
                        lightness < 55 ? " on-dark" : "", kLeft + (start + end) / 2 * scale,
                        top + 16, step.micro_batch);
      }
      if (const Interval sent = timeline.transfers[schedule.IndexOf(step)]; sent.end > sent.start) {
        StrAppendFormat(&page, "<rect x='%.2f' y='%d' width='%.2f' height='4' fill='%s'/>",
                        kLeft + sent.start * scale, top + (step.forward ? 25 : 30),
                        (sent.end - sent.start) * scale, kTransferColour);
      }
      page += "\n";
    }
  }
  page += "</svg>\n";
}

struct Point {
  int x;
  std::array<Summary, 2> modes;
};

// Leaves out the shapes that cannot work.
std::vector<Point> Sweep(Shape shape, int Shape::* varied, int first, int last, bool batch,
                         const Costs& ms) {
  std::vector<Point> points;
  const int stride = varied == &Shape::micro_batches
                         ? std::max((last - first) / kMostPoints / shape.stages, 1) * shape.stages
                         : (last - first) / kMostPoints + 1;
  for (shape.*varied = first; shape.*varied <= last; shape.*varied += stride) {
    const absl::StatusOr<Program> off = Program::Create(shape, {false, batch});
    const absl::StatusOr<Program> on = Program::Create(shape, {true, batch});
    if (off.ok() && on.ok())
      points.push_back({shape.*varied, {Summarise(*off, ms).value(), Summarise(*on, ms).value()}});
  }
  return points;
}

void DrawChart(std::string& page, const char* title, const std::vector<Point>& points) {
  double highest = 1e-9;
  for (const Point& point : points)
    highest = std::max({highest, point.modes[0].exposed, point.modes[1].exposed});
  const double tick = highest > 1e-6 ? TickOf(highest, 5) : 1;
  const int ticks = static_cast<int>(std::ceil(highest / tick));
  const auto x = [&](size_t i) {
    return 100 + 470 * (static_cast<double>(i) + 0.5) / static_cast<double>(points.size());
  };
  const auto y = [&](double value) { return 170 - 160 * value / (tick * ticks); };
  StrAppendFormat(&page,
                  "<div><h2>Exposed transfer time as %s grow</h2><svg viewBox='0 0 580 218' "
                  "role='img' aria-label='A chart of that'>\n",
                  title);
  for (int i = 0; i <= ticks; ++i) {
    StrAppendFormat(
        &page,
        "<path d='M100 %.1fH570' stroke='#e9ecef'/><text class='end' x='94' y='%.1f'>%g ms</text>",
        y(i * tick), y(i * tick) + 4, i * tick);
  }
  page +=
      "<text class='end' x='94' y='192'>how many</text><text class='end' x='94' "
      "y='210'>activations</text>\n";
  for (size_t i = 0; i < points.size(); ++i) {
    StrAppendFormat(
        &page,
        "<text class='mid' x='%.1f' y='192'>%d</text><text class='mid' x='%.1f' y='210'>%d</text>",
        x(i), points[i].x, x(i), points[i].modes[1].peak_activations);
    for (size_t mode = 0; mode < 2; ++mode) {
      const double exposed = points[i].modes[mode].exposed;
      const size_t previous = i == 0 ? 0 : i - 1;
      StrAppendFormat(&page,
                      "<path d='M%.1f %.1fL%.1f %.1f' stroke='%s' stroke-width='2'/><circle "
                      "cx='%.1f' cy='%.1f' r='4' fill='%s'><title>%s: %g ms</title></circle>\n",
                      x(previous), y(points[previous].modes[mode].exposed), x(i), y(exposed),
                      kModeColours[mode], x(i), y(exposed), kModeColours[mode], kModeNames[mode],
                      exposed);
    }
  }
  StrAppendFormat(&page,
                  "</svg><p><i style='background:%s'></i>overlap off<i "
                  "style='background:%s'></i>overlap on</p></div>\n",
                  kModeColours[0], kModeColours[1]);
}

}  // namespace

absl::StatusOr<std::string> PipelinePage(const Shape& shape, bool batch, const Costs& ms) {
  if (const int64_t steps = int64_t{shape.stages} * shape.chunks * shape.micro_batches;
      steps > kMostDrawnSteps) {
    return Invalid("--html draws up to ", kMostDrawnSteps,
                   " forward steps (stages x chunks x micro-batches), and this has ", steps);
  }
  FUSECOMM_ASSIGN_OR_RETURN(const Program off, Program::Create(shape, {false, batch}));
  FUSECOMM_ASSIGN_OR_RETURN(const Program on, Program::Create(shape, {true, batch}));
  const std::array<Timeline, 2> timelines = {Simulate(off, ms).value(), Simulate(on, ms).value()};

  std::string page = absl::StrFormat(
      "<!doctype html>\n<html lang='en'><meta charset='utf-8'><meta name='viewport' "
      "content='width=device-width'>\n"
      "<title>Pipeline overlap</title><style>%s</style>\n<h1>Why overlap helps a pipeline</h1>\n"
      "<p>Simulated: %s. Forward %g ms, backward %g ms, a transfer %g ms. Numbers are "
      "micro-batches; darker is a later chunk.</p>\n"
      "<p><i style='background:%s'></i>forward<i style='background:%s'></i>backward<i "
      "style='background:#e9ecef'></i>idle"
      "<i style='background:%s;height:4px;vertical-align:3px'></i>sending (upper: forward, lower: "
      "backward)</p>\n",
      kStyle, on.schedule.Describe(), ms.forward, ms.backward, ms.transfer, ColourOf(true, 70),
      ColourOf(false, 70), kTransferColour);
  constexpr std::array kCaptions = {
      "A rank computes nothing while it sends or receives, so every transfer leaves a gap.",
      "Transfers run under the next step. They show only where a rank has nothing else to "
      "compute."};
  for (size_t mode = 0; mode < 2; ++mode) {
    const Program& program = mode == 0 ? off : on;
    StrAppendFormat(&page, "<h2>%s: a step takes %g ms, of which transfers add %g</h2><p>%s</p>\n",
                    kModeNames[mode], timelines[mode].length, Summarise(program, ms)->exposed,
                    kCaptions[mode]);
    DrawTimeline(page, program, timelines[mode],
                 std::max(timelines[0].length, timelines[1].length));
  }

  page += "<div class='charts'>\n";
  Shape growing = shape;
  growing.contiguous = 0;
  DrawChart(page, "micro-batches",
            Sweep(growing, &Shape::micro_batches, shape.stages,
                  std::max(2 * shape.micro_batches, 8 * shape.stages), batch, ms));
  if (shape.chunks > 1) {
    DrawChart(page, "contiguous ones",
              Sweep(shape, &Shape::contiguous, std::min(shape.stages, shape.micro_batches),
                    shape.micro_batches, batch, ms));
  }
  return page + "</div></html>\n";
}

}  // namespace fusecomm::tools
