"""The failures a user is told about in one message, each with its exit status."""


class MinirlError(Exception):
    """The run failed."""

    status = 1


class InputError(MinirlError, ValueError):
    """A config, data file or model name is wrong. The message names the key, or the file and row."""

    status = 2


class OutOfMemory(MinirlError):
    """Memory ran out where no size is left to halve."""


class Diverged(MinirlError):
    """Training has stopped giving finite numbers."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Try a lower optimizer.lr, or model.precision=fp32. Checkpoints are as they were")


class Interrupted(MinirlError):
    """A signal stopped the run, after its checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
