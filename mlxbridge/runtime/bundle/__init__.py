"""Saved programs: a plain package, or an .mlxbridge bundle of packages and MLX segments."""
