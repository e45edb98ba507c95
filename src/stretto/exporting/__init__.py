"""Plans as object files, for programs that run without Python."""
