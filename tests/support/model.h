// A gradient sync over a list of float32 tensors, in the memory of the rank's world.
#pragma once

#include <string>
#include <vector>

#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace fusecomm::test {

class Model {
 public:
  // Tensors are named "t0", "t1" and so on.
  Model(Rank& self, const std::vector<size_t>& counts, fusecomm_sync_options options,
        fusecomm_dtype dtype = FUSECOMM_FLOAT32)
      : self_(self), counts_(counts) {
    std::vector<std::string> names;
    std::vector<fusecomm_tensor> tensors;
    names.reserve(counts.size());
    for (const size_t count : counts)
      tensors.push_back(
          {names.emplace_back("t" + std::to_string(names.size())).c_str(), count, dtype});
    options.struct_size = sizeof(options);
    options.memory = self.world.memory;
    sync_ =
        cpp::Create(fusecomm_sync_create, self.comm(), tensors.data(), tensors.size(), &options);
  }

  fusecomm_sync* sync() const { return sync_.get(); }
  size_t buckets() const { return fusecomm_plan_bucket_count(fusecomm_sync_plan(sync())); }
  void* View(size_t tensor) const { return cpp::Get(fusecomm_sync_view, sync(), tensor); }
  Floats Gradient(size_t tensor) const { return Fetch(self_, View(tensor), counts_[tensor]); }
  bool HasStarted(size_t bucket) const {
    fusecomm_request* const request = cpp::Get(fusecomm_sync_bucket_request, sync(), bucket);
    fusecomm_request_release(request);
    return request != nullptr;
  }

  void Produce(size_t tensor, float value) const {
    Put(self_, View(tensor), Floats(counts_[tensor], value));
    EXPECT_OK(fusecomm_sync_mark_ready(sync(), tensor));
  }
  void Finish() const { EXPECT_OK(fusecomm_sync_finish(sync())); }
  void Rebuild(fusecomm_rebuild how) { sync_ = cpp::Create(fusecomm_sync_rebuild, sync(), how); }

 private:
  Rank& self_;
  std::vector<size_t> counts_;
  cpp::Sync sync_;
};

}  // namespace fusecomm::test
