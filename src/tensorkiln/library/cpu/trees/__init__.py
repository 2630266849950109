"""Tree ensembles on CPUs. `ensemble` has the plan, and `walk` and `sweep` the two ways to find a row's leaves."""
