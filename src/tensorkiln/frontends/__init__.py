"""Front ends: each imports one format into the graph. The rest of Tensorkiln reaches them through `source`."""
