"""Seeded random graphs, run under random plans and compared with onnxruntime. ``tests/fuzz.py`` is its command."""
