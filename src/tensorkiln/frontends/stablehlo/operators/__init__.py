"""Converters for the operations of StableHLO and CHLO, one module for each family."""
