"""What a failure of the library raises."""

from fusecomm import _C


class Error(RuntimeError):
    """A failure of the library.

    Args:
        message: What has failed, and on which rank.
        status: The kind of failure, such as "mismatch", "peer lost" or "timeout". It is kept as the
            attribute `status`.
    """

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


_C.set_error_type(Error)
