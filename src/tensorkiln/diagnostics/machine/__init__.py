"""What this machine has, what it can do, and what is wrong with it."""
