"""Tracing NaNs, infinities and zeros. `tracer` finds suspect dispatches, and `root_cause` the node behind one."""
