"""The exit codes, and the short message and code for each error that is no bug."""

from llmtrain.presets.errors import DISK_FULL, Diverged, UserError, describe
from llmtrain.presets.retry import may_pass, unavailable

FILE_ERROR, BAD_INPUT, DID_NOT_COMPILE, DOES_NOT_FIT, MAY_RESTART, DIVERGED = 1, 2, 3, 4, 5, 6
MEMORY_ADVICE = "Raise train.grad_accum, set train.remat=full, use more devices, or choose a smaller model or batch."


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and the exit code, or None for a bug."""
    if isinstance(error, Diverged):
        return str(error), DIVERGED
    if isinstance(error, UserError):
        return str(error), MAY_RESTART if may_pass(error) else BAD_INPUT
    if may_pass(error):
        return str(unavailable(getattr(error, "filename", None), error)), MAY_RESTART
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        advice = "Free some space there" if error.errno in DISK_FULL else "Check the path and its permissions"
        return f"{where}{describe(error)}. {advice}, and run the command again.", FILE_ERROR
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "out of memory" in str(error).lower()):
        return f"Out of memory. {MEMORY_ADVICE}", DOES_NOT_FIT
    return None
