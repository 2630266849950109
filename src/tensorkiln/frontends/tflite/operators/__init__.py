"""The converters of TFLite's operators, one module for each family. `registry.py` says how to write one."""
