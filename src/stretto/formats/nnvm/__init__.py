"""NNVM's JSON, and MXNet's checkpoints."""
