"""What a failure of the library raises."""

from fusecomm import _C


class Error(RuntimeError):
    """A failure of the library. `status` is its kind, such as "mismatch" or "peer lost"."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


_C.set_error_type(Error)
