"""Where a model's time goes. `recording` measures, `profile` holds the result, and the rest explain or export it."""
