"""How weights are stored, in any format: calibrated palettes, heads in parts, and the bytes themselves."""
