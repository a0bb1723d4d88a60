"""Language models from mlx-lm: patching, export and generation."""
