"""Choosing a routine for each layer, and compiling the choice."""
