"""Where compiled code leaves the float64 reference, and which rewrite made it."""
