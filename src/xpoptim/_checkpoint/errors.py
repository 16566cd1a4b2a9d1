"""Why a sound file does not load."""


class MisfitError(Exception):
    """The run cannot go on in the new model. The message follows the name of the file."""
