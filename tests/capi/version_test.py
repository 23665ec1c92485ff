"""MODULE.bazel cannot read the version from the header, and so repeats it."""

import re
from pathlib import Path


def test_the_bazel_module_has_the_version_of_the_header():
    header = Path("capi/include/fusecomm/types.h").read_text()
    (version,) = re.findall(r'#define FUSECOMM_VERSION "(.+)"', header)
    module = Path("MODULE.bazel").read_text()
    assert re.findall(r'^module\([^)]*\bversion = "(.+?)"', module, re.M) == [version]
