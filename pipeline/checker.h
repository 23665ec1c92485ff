// Refuses a program that could deadlock or mix messages up.
#pragma once

#include "pipeline/program.h"

namespace fusecomm::pipeline {

// Proves that the program ends, and that each recv gets its own send, on the strictest transport:
// nothing is buffered, messages have no tags, and a communicator runs one request at a time. On
// streams, every step also waits for all that its rank has posted.
absl::Status Check(const Program& program);

}  // namespace fusecomm::pipeline
