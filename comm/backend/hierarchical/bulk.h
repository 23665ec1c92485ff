// The large collectives across hosts. The ranks must have agreed on the call.
#pragma once

#include "comm/backend/hierarchical/chunk_pipeline.h"
#include "comm/backend/hierarchical/hierarchy.h"
#include "comm/core/layout.h"

namespace fusecomm::hierarchical {

// What one of these algorithms has to itself while it runs.
struct Workspace {
  Hierarchy& hierarchy;
  ChunkPipeline pipeline;
  Layout layout;        // Of the call, over all ranks.
  Layout local_layout;  // Of one step inside the host.
  std::vector<const std::byte*> sources;

  // Runs `local_layout`.
  Task InsideHost(const std::byte* in, std::byte* out,
                  std::optional<kernels::Reduction> reduction = std::nullopt) {
    return hierarchy.local.collectives.exchange().Stream({&local_layout, in, out, reduction});
  }
};

Task BulkAllReduce(Workspace& workspace, const Call& call);
// For a call with stripes.
Task QuantisedAllReduce(Workspace& workspace, const Call& call);

// These take their pieces from `workspace.layout`.
Task BulkReduceParts(Workspace& workspace, const Call& call);  // Reduce-scatter and reduce.
Task BulkAllGather(Workspace& workspace, const Call& call);
Task BulkBroadcast(Workspace& workspace, const Call& call);
// Every piece straight from its sender to its receiver.
Task BulkDirect(Workspace& workspace, const std::byte* in, std::byte* out,
                Outstanding& outstanding);

}  // namespace fusecomm::hierarchical
