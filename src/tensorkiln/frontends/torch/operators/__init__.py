"""One function for each ATen operator. `registry` says how to write one."""
