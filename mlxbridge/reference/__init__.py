"""The oracles: each function that SciPy lacks, by its definition, in float64 NumPy. Nothing here uses MLX."""
