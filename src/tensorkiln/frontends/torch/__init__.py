"""From PyTorch's graphs of ATen operators to ours. Importing any module of this package imports PyTorch."""
