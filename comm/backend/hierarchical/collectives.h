// Every collective across hosts: small ones inside the signature exchange, large ones after it.
#pragma once

#include <vector>

#include "comm/backend/hierarchical/bulk.h"
#include "comm/backend/hierarchical/signature_exchange.h"

namespace fusecomm::hierarchical {

class Collectives {
 public:
  explicit Collectives(Hierarchy& hierarchy)
      : hierarchy_(hierarchy),
        signatures_(hierarchy),
        workspace_{hierarchy},
        table_(signatures_.capacity()) {}

  Task Run(const Call& call, uint64_t sequence);

 private:
  Task SmallReduceParts(const Call& call, uint64_t sequence, size_t bytes);
  Task SmallMove(const Call& call, uint64_t sequence, size_t rows, size_t columns);
  Task AverageIntegers(const Call& call, uint64_t sequence);
  Task Large(const Call& call, uint64_t sequence);
  Task StartBulk(const Call& call);
  Task UnevenAllToAll(const Call& call, uint64_t sequence);

  Hierarchy& hierarchy_;
  SignatureExchange signatures_;
  Workspace workspace_;
  std::vector<std::byte> table_;
  std::vector<size_t> announced_counts_;
  Outstanding outstanding_;
};

}  // namespace fusecomm::hierarchical
