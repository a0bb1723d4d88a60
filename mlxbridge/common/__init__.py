"""What the packages of functions share: launch geometry, accurate sums and products, and cached tables."""
