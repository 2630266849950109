"""A speech recogniser on Tensorkiln: `python -m examples.speech --help`."""


class SpeechError(Exception):
    """A model, a recording or a list cannot be used, for a reason that the user can fix."""
