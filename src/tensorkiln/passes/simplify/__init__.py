"""Canonicalisation and algebraic simplification."""
