"""The eager device "ocl": each operator is traced alone, compiled with its sizes as arguments, and queued."""
