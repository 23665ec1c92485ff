// Executes a schedule with the caller's forward and backward steps.
#pragma once

#include <functional>
#include <memory>

#include "fusion/gradient_sync.h"
#include "pipeline/transfers.h"

namespace fusecomm::pipeline {

// capi/include/fusecomm/pipeline.h gives the contract of these two.
struct Turn {
  // With dynamic sizes, sets `output`.
  absl::Status Allocate(size_t bytes);

  Step step;
  std::span<const std::byte> input;
  std::span<std::byte> output;
  std::span<const std::byte> forward_input;
  std::string_view input_description;
  std::string_view output_description;
  double loss = 0;
  double loss_weight = 1;
  Transfers* allocator = nullptr;  // Null if it cannot allocate.
};

struct Work {
  std::function<size_t(int micro_batch, int part)> output_bytes;
  std::function<absl::Status(Turn&)> compute;
  std::vector<GradientSync*> syncs;  // By chunk; empty, or null, without data parallelism.
  Elements tied;
  std::function<absl::Status()> end_of_backward;  // May be empty.
};

class Runner {
 public:
  // Collective. With `tied`, the first and last rank share weights.
  static absl::StatusOr<Runner> Create(const std::shared_ptr<Communicator>& comm,
                                       const Shape& shape, ExchangeOptions options, bool tied);

  const Program& program() const { return programs_.training; }
  Communicator& comm() const { return exchange_.comm(); }

  // Collective. If the contiguous micro-batches do not suit the new number, it takes the default.
  absl::Status SetMicroBatches(int count);

  // Returns the mean loss where it arrives, and otherwise NaN. A failure aborts the communicator.
  absl::StatusOr<double> Run(const Work& work, bool evaluation);

  // Between the first and the last rank. Returns whether either has `produced` it.
  absl::StatusOr<bool> SumTied(const Elements& gradient, bool produced);

 private:
  class Pass;
  struct Programs {
    static absl::StatusOr<Programs> Create(Shape shape, Mode mode);

    Program training;
    Program evaluation;
  };

  Runner(const Shape& shape, Programs programs, Exchange exchange)
      : given_shape_(shape),
        programs_(std::move(programs)),
        exchange_(std::move(exchange)),
        pool_(std::make_unique<BufferPool>(comm(), exchange_.location().memory)) {}

  Shape given_shape_;
  Programs programs_;
  Exchange exchange_;
  std::unique_ptr<BufferPool> pool_;
  bool tied_ = false;
  bool has_summed_tied_ = false;        // In this step.
  std::shared_ptr<Communicator> ends_;  // The first and the last rank, if they share weights.
};

}  // namespace fusecomm::pipeline
