"""The failures that a user is told about in one message, each with its exit status."""


class MinirlError(Exception):
    """The run failed. A command prints the message with no traceback, and exits with `status`."""

    status = 1


class InputError(MinirlError, ValueError):
    """A config, a data file or a model's name is wrong.

    The message names the key, or the file and the row.
    """

    status = 2


class OutOfMemory(MinirlError):
    """Memory ran out, and no batch size is left to halve."""


class Diverged(MinirlError):
    """Training has stopped giving finite numbers."""

    def __init__(self, cause: str) -> None:
        advice = "Try a lower optimizer.lr, or model.precision=fp32"
        super().__init__(f"{cause}. {advice}. Checkpoints are as they were")


class Interrupted(MinirlError):
    """A signal stopped the run, after its checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal  # as a shell reports a process that a signal has ended


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, which is short enough to quote inside ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
