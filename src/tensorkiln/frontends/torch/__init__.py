"""The PyTorch front end, for FX graphs of ATen operators. Importing any of its modules imports PyTorch."""
