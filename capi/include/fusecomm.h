/** @file
 * fusecomm: fast, reproducible communication for distributed training. This C99 header includes one
 * header for each topic. These conventions hold in all of them:
 *
 * - A function that can fail returns a fusecomm_status, and fusecomm_last_error() has the message.
 *   A call refused with FUSECOMM_INVALID_ARGUMENT has had no effect.
 * - An options struct begins with `struct_size`. Zero the struct, set that field to its sizeof, and
 *   fill in what you need. Zero always means the default, and so does a NULL struct. Later releases
 *   only append fields. Set `struct_size` also in a struct that the library fills in.
 * - "Collective" means that every rank of the communicator must make the call, in the same order as
 *   its other collectives, and from one thread at a time. A "local" call needs no other rank.
 * - The library never exits, aborts or prints unasked.
 */
#ifndef FUSECOMM_H_
#define FUSECOMM_H_

#include "fusecomm/batch.h"
#include "fusecomm/collectives.h"
#include "fusecomm/comm.h"
#include "fusecomm/grid.h"
#include "fusecomm/inspect.h"
#include "fusecomm/pipeline.h"
#include "fusecomm/queue.h"
#include "fusecomm/recovery.h"
#include "fusecomm/request.h"
#include "fusecomm/snapshot.h"
#include "fusecomm/sync.h"
#include "fusecomm/types.h"

#endif
