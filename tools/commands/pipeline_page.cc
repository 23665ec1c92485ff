#include "tools/commands/pipeline_page.h"

#include <algorithm>
#include <cmath>
#include <inja/inja.hpp>

#include "absl/strings/str_cat.h"
#include "tools/commands/axis.h"

extern "C" const char fusecomm_embedded_pipeline_page[];  // NOLINT

namespace fusecomm::tools {
namespace {

using nlohmann::json;
using namespace pipeline;

constexpr int64_t kMostDrawnSteps = 20'000;
constexpr int kMostPoints = 12;
constexpr std::array kHues = {210, 140, 140, 45};  // By Phase, as in the page's legend.

json TimelineOf(const Program& program, const Costs& ms) {
  const Timeline timeline = Simulate(program, ms).value();
  json ranks = json::array();
  for (size_t rank = 0; rank < program.ranks.size(); ++rank) {
    for (size_t i = 0; i < timeline.steps[rank].size(); ++i) {
      const Step& step = program.ranks[rank].steps[i];
      const Interval sent = timeline.transfers[program.schedule.IndexOf(step)];
      ranks[rank].push_back({{"phase", Name(step.phase)},
                             {"hue", kHues[static_cast<size_t>(step.phase)]},
                             {"to_next", program.schedule.SendsToNext(step)},
                             {"micro_batch", step.micro_batch},
                             {"chunk", program.schedule.ChunkOf(step)},
                             {"start", timeline.steps[rank][i].start},
                             {"end", timeline.steps[rank][i].end},
                             {"send_start", sent.start},
                             {"send_end", sent.end}});
    }
  }
  return {{"overlap", program.mode.overlap ? "on" : "off"},
          {"length", timeline.length},
          {"exposed", Summarise(program, ms)->exposed},
          {"ranks", ranks}};
}

// Leaves out the shapes that cannot work.
json ChartOf(const char* title, Shape shape, int Shape::* varied, int first, int last, bool batch,
             const Costs& ms) {
  json points = json::array();
  double highest = 1e-9;
  const int stride = varied == &Shape::micro_batches
                         ? std::max((last - first) / kMostPoints / shape.stages, 1) * shape.stages
                         : (last - first) / kMostPoints + 1;
  for (shape.*varied = first; shape.*varied <= last; shape.*varied += stride) {
    const absl::StatusOr<Program> off = Program::Create(shape, {false, batch});
    const absl::StatusOr<Program> on = Program::Create(shape, {true, batch});
    if (!off.ok() || !on.ok()) continue;
    const Summary without = Summarise(*off, ms).value();
    const Summary with = Summarise(*on, ms).value();
    highest = std::max({highest, without.exposed, with.exposed});
    points.push_back({{"x", shape.*varied},
                      {"off", without.exposed},
                      {"on", with.exposed},
                      {"activations", with.peak_activations}});
  }
  const double tick = highest > 1e-6 ? TickOf(highest, 5) : 1;
  return {{"title", title},
          {"points", points},
          {"tick", tick},
          {"ticks", static_cast<int>(std::ceil(highest / tick))}};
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
  json data = {{"schedule", on.schedule.Describe()},
               {"stages", shape.stages},
               {"darkest_chunk", std::max(shape.chunks - 1, 1)},
               {"ms",
                {{"forward", ms.forward},
                 {"backward", ms.backward},
                 {"weights", ms.weights},
                 {"transfer", ms.transfer}}},
               {"split", on.schedule.splits_backward()},
               {"timelines", {TimelineOf(off, ms), TimelineOf(on, ms)}}};
  const auto longest =
      std::max<double>({data["timelines"][0]["length"], data["timelines"][1]["length"], 1e-9});
  const double tick = TickOf(longest, 12);
  data.update({{"longest", longest}, {"tick", tick}, {"ticks", static_cast<int>(longest / tick)}});

  Shape growing = shape;
  growing.contiguous = 0;
  data["charts"].push_back(ChartOf("micro-batches", growing, &Shape::micro_batches, shape.stages,
                                   std::max(2 * shape.micro_batches, 8 * shape.stages), batch, ms));
  if (shape.chunks > 1 && !on.schedule.is_v()) {
    data["charts"].push_back(ChartOf("contiguous ones", shape, &Shape::contiguous,
                                     std::min(shape.stages, shape.micro_batches),
                                     shape.micro_batches, batch, ms));
  }

  inja::Environment environment;
  environment.set_html_autoescape(true);
  environment.add_callback(
      "number", 1, [](inja::Arguments& given) { return absl::StrCat(given[0]->get<double>()); });
  return environment.render(fusecomm_embedded_pipeline_page, data);
}

}  // namespace fusecomm::tools
