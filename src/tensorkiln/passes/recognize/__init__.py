"""Pattern matching for operators that exporters decompose."""
