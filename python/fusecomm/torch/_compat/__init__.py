"""Every private name of PyTorch and of the frameworks that the package uses, and every patch.

Importing this changes nothing, and works whichever of those names is missing. Where a name only
makes things faster, there is a fallback. For the others, the feature that needs it says so.
"""

from fusecomm.torch._compat.checkpoint_patches import *  # noqa: F403
from fusecomm.torch._compat.frameworks import *  # noqa: F403
from fusecomm.torch._compat.names import *  # noqa: F403
from fusecomm.torch._compat.patches import *  # noqa: F403
