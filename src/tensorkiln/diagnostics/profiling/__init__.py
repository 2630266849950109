"""The profiler. `profiler` measures, `profile` holds the result, and the rest explain or export it."""
