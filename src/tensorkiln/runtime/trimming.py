"""When memory that calls have stopped using goes back to the system. `host.trimming` does it for a context."""

#: Anything smaller is kept.
LEAST_BYTES = 1 << 20

#: Memory goes back once a whole period of calls has not needed it. If it is soon needed again, the period grows.
#: If it is needed again only much later, taking it anew costs little, and the period starts over.
FIRST_PERIOD, LONGEST_PERIOD = 32, 8192
BACKOFF = 4
SOON_NANOSECONDS = 10_000_000_000
