"""Running an artifact on an OpenCL device. PyOpenCL is imported only when a device is asked for."""
