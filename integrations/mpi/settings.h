// The options of `fusecomm mpi`, which reach this library in environment variables.
#pragma once

#include <array>
#include <string_view>

namespace fusecomm::mpi {

enum class RouteSetting { kAuto, kFastest, kFusecomm, kMpi };
inline constexpr const char* kRouteVariable = "FUSECOMM_MPI_ROUTE";
inline constexpr std::array<std::string_view, 4> kRouteWords{"auto", "fastest", "fusecomm", "mpi"};

// Only the first finds every mistake before a result is used.
enum class CompareSetting { kFirst, kFastest, kLater };
inline constexpr const char* kCompareVariable = "FUSECOMM_MPI_COMPARE";
inline constexpr std::array<std::string_view, 3> kCompareWords{"first", "fastest", "later"};

inline constexpr const char* kHostBuffersVariable = "FUSECOMM_MPI_HOST_BUFFERS";
inline constexpr const char* kReportVariable = "FUSECOMM_MPI_REPORT";

// The same on all ranks.
struct Settings {
  RouteSetting route = RouteSetting::kAuto;
  CompareSetting compare = CompareSetting::kFirst;
};

}  // namespace fusecomm::mpi
