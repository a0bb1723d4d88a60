"""All that mlxbridge knows of MLX beyond its documented API, and the one way in which it patches."""
