#include "comm/diagnosis.h"

#include "comm/shm/handshake.h"
#include "comm/os/machine.h"
#include "comm/ucx/worker.h"

namespace fusecomm {
namespace {

absl::Status TrySharedMemory() {
  FUSECOMM_RETURN_IF_ERROR(shm::Handshake().Open(RandomIdentity()));
  FUSECOMM_ASSIGN_OR_RETURN(const shm::SharedFile file, shm::SharedFile::Create());
  FUSECOMM_ASSIGN_OR_RETURN(const shm::Mapping mapping, file.Map(0, shm::kPageBytes));
  return file.Reserve(0, shm::kPageBytes, mapping.data());
}

absl::Status TryUcx(Finding& finding) {
  FUSECOMM_ASSIGN_OR_RETURN(const ucx::Api* api, ucx::Api::Get());
  finding.version = api->version;
  finding.library = api->path;
  FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<const ucx::Context> context, ucx::Context::Create());
  finding.transports = context->Transports();
  return ucx::Worker::Create(context).status();
}

}  // namespace

std::vector<Finding> DiagnoseBackends() {
  Finding ucx{.backend = "ucx"};
  ucx.status = TryUcx(ucx);
  return {{.backend = "shm", .status = TrySharedMemory()}, ucx};
}

}  // namespace fusecomm
