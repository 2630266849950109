"""Diagnosis of the machine: its installation, its roofline, and its OpenCL devices."""
