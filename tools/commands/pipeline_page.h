// One self-contained HTML page that shows what overlap does to a pipeline.
#pragma once

#include <string>

#include "pipeline/simulator.h"

namespace fusecomm::tools {

// `batch` is as in pipeline::Mode, and the costs are in milliseconds.
absl::StatusOr<std::string> PipelinePage(const pipeline::Shape& shape, bool batch,
                                         const pipeline::Costs& ms);

}  // namespace fusecomm::tools
