// The program's collectives, and its calls that make communicators.
#pragma once

#include "integrations/mpi/intercepted.h"

namespace fusecomm::mpi {

void InterceptCollectives(fusecomm_mpi_redirect redirect);

}  // namespace fusecomm::mpi
