"""Graphs of MLX functions: capture, passes, replay and planning. Nothing here knows of Core ML."""
