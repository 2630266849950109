"""Tuned kernels, written in the kernel language. `plan` says how one meets the schedule."""
