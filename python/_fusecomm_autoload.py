"""Runs inside every `import torch`, through the entry point `torch.backends`.

It lies outside the package and imports nothing of it unasked, so that it costs no time and cannot
break that import.
"""

import os


def replace_gloo_if_asked() -> None:
    value = os.environ.get("FUSECOMM_REPLACE_GLOO", "").strip().lower()
    if value in ("", "0", "off", "false", "no", "f", "n"):
        return
    if value not in ("1", "on", "true", "yes", "t", "y"):
        raise ValueError(f"FUSECOMM_REPLACE_GLOO is {value!r}; it must be 1 or 0")
    from fusecomm.torch.backend import gloo

    gloo.replace()
