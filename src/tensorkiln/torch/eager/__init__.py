"""The eager PrivateUse1 device "ocl": each operator is traced alone, compiled for dynamic shapes, and enqueued."""
