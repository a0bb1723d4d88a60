"""Writes .mlpackage folders.

coremltools supplies the schema, but not the builder: importing it takes longer than
a whole conversion here, it holds copies of every weight, and several of its passes change results.
"""
