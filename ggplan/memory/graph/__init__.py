"""Replays ggml on the shapes of a prompt's graph, to size the compute buffer and the scratch pool."""
