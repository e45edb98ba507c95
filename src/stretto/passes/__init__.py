"""Graph in, graph out: inference, folding and fusion."""
