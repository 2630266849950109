"""The converters, one module for each family. Every module in this package is found and loaded by the registry."""
