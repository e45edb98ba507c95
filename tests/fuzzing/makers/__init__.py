"""Importing these modules fills the table of makers."""

from fuzzing.makers import control, elementwise, images, indexing, microsoft, movement, rows, sequences  # noqa: F401
