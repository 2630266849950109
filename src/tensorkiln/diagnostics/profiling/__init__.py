"""The profiler. `recording` measures, `profile` holds the result, and the rest explain or export it."""
