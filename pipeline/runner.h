// Executes a schedule with the caller's forward and backward steps.
#pragma once

#include <functional>
#include <memory>

#include "fusion/gradient_sync.h"
#include "pipeline/buffer_pool.h"
#include "pipeline/exchange.h"

namespace fusecomm::pipeline {

// capi/include/fusecomm/pipeline.h gives the contract of these two.
struct Turn {
  Step step;
  std::span<const std::byte> input;
  std::span<std::byte> output;
  std::span<const std::byte> forward_input;
  double loss = 0;
};

struct Work {
  std::function<size_t(int micro_batch, int part)> output_bytes;
  std::function<absl::Status(Turn&)> compute;
  std::vector<GradientSync*> syncs;  // By chunk; empty, or null, without data parallelism.
  Elements tied;
};

class Runner {
 public:
  // Collective. With `tied`, the first and last rank share weights.
  static absl::StatusOr<Runner> Create(const std::shared_ptr<Communicator>& comm,
                                       const Shape& shape, ExchangeOptions options, bool tied);

  const Schedule& schedule() const { return training_.schedule; }
  Communicator& comm() const { return exchange_.comm(); }

  // Returns the mean loss where it arrives, and otherwise NaN. A failure aborts the communicator.
  absl::StatusOr<double> Run(const Work& work, bool evaluation);

 private:
  class Pass;

  Runner(Program training, Program evaluation, Exchange exchange)
      : training_(std::move(training)),
        evaluation_(std::move(evaluation)),
        exchange_(std::move(exchange)),
        pool_(exchange_.memory()) {}

  Program training_;
  Program evaluation_;
  Exchange exchange_;
  BufferPool pool_;
  bool tied_ = false;
  std::shared_ptr<Communicator> ends_;  // The first and the last rank, if they share weights.
};

}  // namespace fusecomm::pipeline
