"""`python -m fusecomm.torch.build` compiles the backend into the installed package.

Every user of that installation can then run it with no compiler and no writable home.
"""

from fusecomm.torch.backend import extension

if __name__ == "__main__":
    print(extension.install())
