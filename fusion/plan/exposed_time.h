// Predicts how much of a step's communication a backward pass cannot hide, and minimises it.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "fusion/plan/plan.h"

namespace fusecomm {

// How long one bucket of this many bytes takes. It must not fall as they grow.
using BucketCost = absl::FunctionRef<double(size_t bytes)>;

// Buckets go one after another, each once its last gradient has arrived. `arrivals` are seconds by
// tensor. The result is the time from the last arrival to the end of the last bucket.
double ExposedSeconds(const Plan& plan, std::span<const double> arrivals, BucketCost cost);

// The cuts of PlanPolicy with the least exposed time. `bytes` and the ascending `arrivals` are by
// position in the order of arrival.
std::vector<size_t> BestCuts(std::span<const size_t> bytes, std::span<const double> arrivals,
                             BucketCost cost);

}  // namespace fusecomm
