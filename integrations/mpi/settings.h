// The options of `fusecomm mpi`, which reach this library in environment variables.
#pragma once

#include <array>
#include <string_view>

namespace fusecomm::mpi {

enum class RouteSetting { kAuto, kFastest, kFusecomm, kMpi };
inline constexpr const char* kRouteVariable = "FUSECOMM_MPI_ROUTE";
inline constexpr std::array<std::string_view, 4> kRouteWords{"auto", "fastest", "fusecomm", "mpi"};

enum class CompareSetting { kAuto, kLater, kFirst };
inline constexpr const char* kCompareVariable = "FUSECOMM_MPI_COMPARE";
inline constexpr std::array<std::string_view, 3> kCompareWords{"auto", "later", "first"};

inline constexpr const char* kHostBuffersVariable = "FUSECOMM_MPI_HOST_BUFFERS";
inline constexpr const char* kReportVariable = "FUSECOMM_MPI_REPORT";

// The same on all ranks.
struct Settings {
  RouteSetting route = RouteSetting::kAuto;
  CompareSetting compare = CompareSetting::kAuto;
};

}  // namespace fusecomm::mpi
