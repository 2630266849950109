"""A model as an object file, a header and its weights, for a C program to link and run with no Python."""

from tensorkiln.c_library.writing import write_c_library

__all__ = ["write_c_library"]
