"""Compares a program's results with MLX's, on examples and on probes, and finds where they part."""
