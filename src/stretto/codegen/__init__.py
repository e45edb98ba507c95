"""The kernel language, processor descriptions and the LLVM back end."""
