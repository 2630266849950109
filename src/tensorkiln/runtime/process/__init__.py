"""Living in the host process: forks, signals, stacks and worker processes."""
