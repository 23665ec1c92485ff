#include "comm/init/diagnosis.h"

#include "comm/backend/nccl/api.h"
#include "comm/backend/shm/handshake.h"
#include "comm/backend/ucx/worker.h"
#include "comm/memory/cuda/launcher.h"
#include "comm/os/machine.h"
#include "sharp/prerequisites.h"

namespace fusecomm {
namespace {

absl::Status TrySharedMemory() {
  FUSECOMM_RETURN_IF_ERROR(shm::Handshake().Open(RandomIdentity()));
  FUSECOMM_ASSIGN_OR_RETURN(const shm::SharedFile file, shm::SharedFile::Create());
  FUSECOMM_ASSIGN_OR_RETURN(const shm::Mapping mapping, file.Map(0, shm::kPageBytes));
  return file.Reserve(0, shm::kPageBytes, mapping.data());
}

absl::Status TryUcx(BackendDiagnosis& diagnosis) {
  FUSECOMM_ASSIGN_OR_RETURN(const ucx::Api* api, ucx::Api::Get());
  diagnosis.version = api->version;
  diagnosis.library = api->path;
  FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<const ucx::Context> context,
                            ucx::Context::Create());
  diagnosis.transports = context->Transports();
  return ucx::Worker::Create(context).status();
}

absl::Status TryNccl(BackendDiagnosis& diagnosis) {
  const absl::StatusOr<const nccl::Api*> api = nccl::Api::Get();
  if (api.ok()) {
    diagnosis.version = (*api)->version;
    diagnosis.library = (*api)->path;
  }
  FUSECOMM_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Get());
  diagnosis.transports = {
      absl::StrCat(driver->gpus, " GPUs, with a driver for CUDA ", driver->version)};
  return api.ok() ? cuda::Launcher::CheckBuilt() : api.status();
}

}  // namespace

std::vector<BackendDiagnosis> DiagnoseBackends() {
  BackendDiagnosis ucx{.backend = "ucx"};
  ucx.status = TryUcx(ucx);
  BackendDiagnosis nccl{.backend = "nccl"};
  nccl.status = TryNccl(nccl);
  return {{.backend = "shm", .status = TrySharedMemory()}, ucx, nccl};
}

std::optional<std::string> DiagnoseSharp() {
  BackendDiagnosis nccl;
  if (const absl::Status status = TryNccl(nccl); !status.ok())
    return absl::StrCat("it needs NCCL on a GPU, and ", status.message());
  constexpr int kManyNodes = 1 << 20;
  return sharp::FindObstacle({(*nccl::Api::Get())->version_code, kManyNodes, kManyNodes, 1});
}

}  // namespace fusecomm
