"""Runs compiled programs: the arena, the thread pool and the program cache. It knows nothing of operators."""
