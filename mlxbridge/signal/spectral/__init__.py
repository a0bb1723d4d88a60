"""Fourier transforms of whole signals and of their frames."""
