#include <catch2/catch_session.hpp>

int main(int argc, char** argv) {
  const int status = Catch::Session().run(argc, argv);
  // A test counts as skipped even if only its case on GPUs is.
  return status == Catch::AllTestsSkippedExitCode ? 0 : status;
}
