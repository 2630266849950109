"""From the loop IR to what a device runs. Nothing outside this package knows the syntax of either."""
