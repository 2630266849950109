"""The host program: which dispatch runs when, and on which memory."""
