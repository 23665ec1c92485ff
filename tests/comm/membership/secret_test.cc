#include "comm/membership/secret.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

std::string NewHome() {
  std::string home = std::string(getenv("TEST_TMPDIR")) + "/homeXXXXXX";
  return mkdtemp(home.data());
}

TEST_CASE("a typed secret is stretched by scrypt, and a generated key is used as it is") {
  // From Python: hashlib.scrypt(b"open sesame", salt=b"0123456789abcdef", n=2**15, r=8, p=1, ...).
  CHECK(KeyOfSecret("open sesame\n", "0123456789abcdef")->Hex() ==
        "a1ef74ed4da76dd0a8cb908af706227ae33cffe5ef77e83d6b596e33e3dad1b1");
  CHECK(SaltFor("open sesame") == "0123456789abcdef");
  CHECK(SaltFor("another") != SaltFor("another"));
  const Key key = Key::Random();
  CHECK(KeyOfSecret(key.Hex(), "any salt")->bytes() == key.bytes());
}

TEST_CASE("ranks that make the key file at once get one key, which is theirs alone") {
  const std::string home = NewHome();
  RunRanks(World("abcdefgh").With("HOME", home), [](Rank& self) {
    self.Meet();
    ExpectWorking(self.comm());
  });
  std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(home + "/.fusecomm"),
                                           {});
  REQUIRE(files == std::vector<std::filesystem::path>{home + "/.fusecomm/key"});
  CHECK(status(files[0]).permissions() ==
        (std::filesystem::perms::owner_read | std::filesystem::perms::owner_write));
}

TEST_CASE("hosts with different key files are told how to share one") {
  const std::array homes = {NewHome(), NewHome()};
  RunRanks(World("ab").With("FUSECOMM_TIMEOUT", "2"), [&](Rank& self) {
    setenv("HOME", homes[self.rank].c_str(), 1);
    fusecomm_comm* comm = nullptr;
    EXPECT_ERROR(fusecomm_comm_create(nullptr, &comm),
                 self.rank == 0 ? FUSECOMM_TIMEOUT : FUSECOMM_MISMATCH, "copy ~/.fusecomm/key",
                 "FUSECOMM_SECRET");
  });
}

TEST_CASE("a key file is read as editors save it, or refused with the reason") {
  const std::string key(64, 'c');
  const auto [text, mode, refusal] = GENERATE_COPY(table<std::string, mode_t, std::string>({
      {key, 0600, ""},
      {"\xEF\xBB\xBF" + key + "\r\n", 0400, ""},
      {"\n " + std::string(64, 'C') + " \n\n", 0600, ""},
      {key, 0640, "chmod 600"},
      {"", 0600, "64 hexadecimal digits"},
      {key.substr(1), 0600, "64 hexadecimal digits"},
      {key + "\n" + key, 0600, "64 hexadecimal digits"},
  }));
  const std::string home = NewHome();
  setenv("HOME", home.c_str(), 1);
  mkdir((home + "/.fusecomm").c_str(), 0700);
  std::ofstream(KeyFilePath()) << text;
  chmod(KeyFilePath().c_str(), mode);
  const absl::StatusOr<std::string> secret = SecretOfUser();
  CHECK(secret.value_or("") == (refusal.empty() ? key : ""));
  CHECK(secret.status().message().find(refusal) != std::string::npos);
}

}  // namespace
}  // namespace fusecomm::test
