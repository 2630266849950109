"""The `.kiln` format: writing it, and mapping it."""
