"""The StableHLO front end, which also serves JAX."""
