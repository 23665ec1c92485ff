// Every collective across hosts: small ones inside the agreement, large ones after it.
#pragma once

#include <vector>

#include "comm/ucx/agreement.h"
#include "comm/ucx/bulk.h"

namespace fusecomm::ucx {

class Collectives {
 public:
  explicit Collectives(Fabric& fabric)
      : fabric_(fabric), agreement_(fabric), workspace_{fabric}, table_(agreement_.capacity()) {}

  Task Run(const Call& call, uint64_t sequence);

 private:
  Task SmallReduceParts(const Call& call, uint64_t sequence, size_t bytes);
  Task SmallMove(const Call& call, uint64_t sequence, size_t rows, size_t columns);
  Task Large(const Call& call, uint64_t sequence);
  Task StartBulk(const Call& call);
  Task UnevenAllToAll(const Call& call, uint64_t sequence);

  Fabric& fabric_;
  Agreement agreement_;
  Workspace workspace_;
  std::vector<std::byte> table_;
  std::vector<size_t> announced_counts_;
  Outstanding outstanding_;
};

}  // namespace fusecomm::ucx
