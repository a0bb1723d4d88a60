"""From a function to a program: capture, choose precisions, write, verify what was written, and repair it."""
