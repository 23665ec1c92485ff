#include "integrations/mpi/library.h"

#include <dlfcn.h>

#include <array>
#include <bit>
#include <optional>
#include <string>

namespace fusecomm::mpi {
namespace {

static_assert(sizeof(void*) == sizeof(Handle) && std::endian::native == std::endian::little);

template <typename Pointer>
void Find(const Library& library, const char* name, Pointer& function) {
  function = reinterpret_cast<Pointer>(library.Function(name));
}

std::optional<Abi> AbiOf(const Library& library) {
  int (*abi_version)(int*, int*) = nullptr;
  Find(library, "Abi_get_version", abi_version);
  int major = -1;
  int minor = -1;
  if (abi_version != nullptr) abi_version(&major, &minor);
  if (major > 0) return major == 1 ? std::optional(kStandardAbi) : std::nullopt;
  if (dlsym(library.shared_object, "ompi_mpi_comm_world") != nullptr) return kOpenMpiAbi;
  // MPICH's mpi.h refers to this function, so every library with its ABI has it.
  if (dlsym(library.shared_object, "MPIR_Dup_fn") != nullptr) return kMpichAbi;
  return std::nullopt;
}

}  // namespace

void* Library::Function(const char* name) const {
  return dlsym(shared_object, (std::string("PMPI_") + name).c_str());
}

Handle Library::Predefined(Handle in_mpich, Handle in_standard, const char* in_open_mpi) const {
  if (abi.name != AbiName::kOpenMpi) return abi.name == AbiName::kMpich ? in_mpich : in_standard;
  // An executable that names the object has its own copy, which the library then uses too.
  void* const global = dlsym(RTLD_DEFAULT, in_open_mpi);
  return reinterpret_cast<Handle>(global != nullptr ? global : dlsym(shared_object, in_open_mpi));
}

bool Library::Load(void* library) {
  shared_object = library;
  const std::optional<Abi> known = AbiOf(*this);
  if (!known) return false;
  abi = *known;
  handle_mask = abi.handle_bytes == sizeof(Handle) ? UINT64_MAX : UINT32_MAX;

#define FUSECOMM_FIND(name, ...) Find(*this, #name, name);
#define FUSECOMM_FIND_BOTH(name, ...) FUSECOMM_FIND(name) Find(*this, #name "_c", large.name);
#define FUSECOMM_FIND_OBJECT(name, in_mpich, in_standard, in_open_mpi, member) \
  member = Predefined(in_mpich, in_standard, #in_open_mpi);
  FUSECOMM_MPI_FUNCTIONS(FUSECOMM_FIND)
  FUSECOMM_MPI_WITH_COUNTS(FUSECOMM_FIND_BOTH)
  FUSECOMM_FIND_BOTH(Irecv)
  FUSECOMM_MPI_OBJECTS(FUSECOMM_FIND_OBJECT)
  return true;
}

}  // namespace fusecomm::mpi
