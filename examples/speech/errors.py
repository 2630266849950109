"""The error for what a user can mend."""


class SpeechError(Exception):
    """A model, a recording or a list cannot be used."""
