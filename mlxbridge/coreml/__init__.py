"""Core ML as a format: writing packages, and checking and running what was written."""
