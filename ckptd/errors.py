"""The exceptions that users catch, divided by what they must do next."""


class CheckpointError(Exception):
    """Base of every error that ckptd raises."""


class SaveError(CheckpointError):
    """A save was refused or did not commit. Earlier checkpoints are intact."""


class NotFoundError(CheckpointError):
    """The checkpoint asked for does not exist, or was removed while it was being read."""


class CorruptError(CheckpointError):
    """Stored bytes are missing or damaged. Use another checkpoint."""


class MismatchError(CheckpointError):
    """The checkpoint does not fit the state it was to fill. Nothing was changed."""


def encodable(text: object) -> str:
    """For messages that travel as UTF-8, which a path in them need not be."""
    return str(text).encode(errors="backslashreplace").decode()
