"""A speech recogniser on Tensorkiln: `python -m examples.speech --help`."""
