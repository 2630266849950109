"""Structured control flow: `If` and `Loop`."""
