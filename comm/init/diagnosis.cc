#include "comm/init/diagnosis.h"

#include "comm/backend/nccl/api.h"
#include "comm/backend/shm/handshake.h"
#include "comm/init/network.h"
#include "comm/memory/cuda/gpu.h"
#include "comm/os/machine.h"
#include "comm/security/openssl.h"
#include "comm/transport/ucx/rdma_devices.h"
#include "sharp/prerequisites.h"

namespace fusecomm {
namespace {

absl::Status TrySharedMemory() {
  FUSECOMM_RETURN_IF_ERROR(shm::Handshake().Open(RandomIdentity()));
  FUSECOMM_ASSIGN_OR_RETURN(const shm::SharedFile file, shm::SharedFile::Create());
  FUSECOMM_ASSIGN_OR_RETURN(const shm::Mapping mapping, file.Map(0, shm::kPageBytes));
  return file.Reserve(0, shm::kPageBytes, mapping.data());
}

absl::Status TryTcp(const Settings& settings, BackendDiagnosis& diagnosis) {
  FUSECOMM_ASSIGN_OR_RETURN(const tcp::Address own,
                            tcp::Address::Own(InterfaceAddresses(), "", settings.interfaces));
  diagnosis.version = OpenSslVersion();
  diagnosis.library = "the OpenSSL that is built in";
  diagnosis.transports = own.hosts;
  return absl::OkStatus();
}

absl::Status TryUcx(ucx::Use use, BackendDiagnosis& diagnosis) {
  FUSECOMM_ASSIGN_OR_RETURN(const ucx::Api* api, ucx::Api::Get());
  diagnosis.version = api->version;
  diagnosis.library = api->path;
  FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<ucx::Context> context,
                            ucx::Context::Create({use}));
  diagnosis.transports = context->transports();
  // A worker would open UCX's TCP ports.
  if (context->Has("tcp")) return absl::OkStatus();
  tcp::Listener closed([] {});
  return ucx::UcxTransport::Create(
             context, std::make_shared<tcp::TcpTransport>(closed, tcp::Endpoints(), 0, 1, true))
      .status();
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
  return api.ok() ? cuda::Gpu::Get(0).status() : api.status();  // That loads the kernels.
}

}  // namespace

std::vector<BackendDiagnosis> DiagnoseBackends(const Settings& settings) {
  BackendDiagnosis tcp{.backend = "tcp"};
  tcp.status = TryTcp(settings, tcp);
  BackendDiagnosis ucx{.backend = "ucx"};
  ucx.status = TryUcx(ucx::Use::kAsTold, ucx);
  BackendDiagnosis nccl{.backend = "nccl"};
  nccl.status = TryNccl(nccl);
  return {{.backend = "shm", .status = TrySharedMemory()}, tcp, ucx, nccl};
}

RdmaDiagnosis DiagnoseRdma(const Settings& settings) {
  RdmaDiagnosis rdma{ucx::RdmaDevices(), ucx::CheckRdmaDevices()};
  if (rdma.status.ok() &&
      (settings.backend == BackendChoice::kTcp || settings.backend == BackendChoice::kShm))
    rdma.status = Unsupported("FUSECOMM_BACKEND is ", Name(settings.backend));
  if (BackendDiagnosis unused; rdma.status.ok()) rdma.status = TryUcx(ucx::Use::kRdmaOnly, unused);
  return rdma;
}

std::optional<std::string> DiagnoseSharp() {
  BackendDiagnosis nccl;
  if (const absl::Status status = TryNccl(nccl); !status.ok())
    return absl::StrCat("it needs NCCL on a GPU, and ", status.message());
  constexpr int kManyNodes = 1 << 20;
  return sharp::FindObstacle({(*nccl::Api::Get())->version_code, kManyNodes, kManyNodes, 1},
                             sharp::Use::kAllReduce);
}

}  // namespace fusecomm
