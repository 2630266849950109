"""The back ends: from the loop IR to LLVM IR and OpenCL C. Nothing outside this package knows the syntax of either."""
