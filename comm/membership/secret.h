// What a process proves to be let into a job. A secret of 64 hexadecimal digits is taken for a
// generated key, and is used as it is. Any other was typed, and is stretched with a salt.
#pragma once

#include <string>
#include <string_view>

#include "comm/security/key.h"

namespace fusecomm {

inline constexpr size_t kSaltBytes = 16;

inline constexpr std::string_view kHowToShareASecret =
    "give all ranks one FUSECOMM_SECRET, or copy ~/.fusecomm/key from one host to the others";

bool IsBlank(std::string_view secret);

std::string KeyFilePath();
// The secret in that file, which is made at first use.
absl::StatusOr<std::string> SecretOfUser();

// One that this process has used with `secret` if there is one, so that it is stretched only once.
std::string SaltFor(std::string_view secret);
absl::StatusOr<Key> KeyOfSecret(std::string_view secret, std::string_view salt);

}  // namespace fusecomm
