"""Tools that say where the time went and where a number went wrong."""
