"""Products with weights in block formats, which stay at about their size in memory and are unpacked in registers."""
