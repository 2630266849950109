"""Where a run goes bad. `watcher` finds suspects among the dispatches, and `blame` the source node behind one."""
