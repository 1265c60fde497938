"""The errors that users see. Each message names the file, the cause and, where there is one, the remedy."""


class EpidVerifyError(Exception):
    """A problem with what the user supplied, as opposed to a bug."""


class InputError(EpidVerifyError):
    """A file, or a value in it, cannot be used."""


class MachineError(EpidVerifyError):
    """A machine folder is unreadable, or was not commissioned for what is asked of it."""


class ComparisonError(EpidVerifyError):
    """Two doses cannot be compared."""
