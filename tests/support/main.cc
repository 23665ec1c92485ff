#include <catch2/catch_session.hpp>

int main(int argc, char** argv) {
  constexpr int kAllTestsSkipped = 4;  // Older releases of Catch2 do not give it a public name.
  const int status = Catch::Session().run(argc, argv);
  // A test counts as skipped even if only its case on GPUs is.
  return status == kAllTestsSkipped ? 0 : status;
}
