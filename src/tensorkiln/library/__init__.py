"""The kernel library: hand-tuned kernels, written in the kernel language. `plan` is their interface to the schedule."""
