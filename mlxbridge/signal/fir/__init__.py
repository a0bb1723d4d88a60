"""Convolution and resampling, with filters of finite length."""
