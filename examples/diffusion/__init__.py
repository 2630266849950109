"""A diffusers pipeline whose networks run in Tensorkiln."""
