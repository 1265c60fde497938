"""The errors that users see. Each message names the file, the cause and, where there is one, the remedy."""


class EpidVerifyError(Exception):
    """A problem with what the user supplied, as opposed to a bug. `code` names its kind for programs."""

    code = "error"


class InputError(EpidVerifyError):
    """A file, or a value in it, cannot be used."""

    code = "unusable_input"


class MachineError(EpidVerifyError):
    """A machine folder is unreadable, or was not commissioned for what is asked of it."""

    code = "not_commissioned"


class ComparisonError(EpidVerifyError):
    """Two doses cannot be compared."""

    code = "not_comparable"
