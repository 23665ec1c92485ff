"""The fusecomm command."""

import os
import sys

from fusecomm._library import NATIVE


def main() -> None:
    os.execv(NATIVE / "bin/fusecomm", ["fusecomm", *sys.argv[1:]])


if __name__ == "__main__":
    main()
