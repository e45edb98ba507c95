"""Ways to compute layers: the Routine protocol, its registry, and the routines for each device."""
