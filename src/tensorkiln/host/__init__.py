"""The host program: the native code that evaluates sizes, allocates memory and launches dispatches."""
