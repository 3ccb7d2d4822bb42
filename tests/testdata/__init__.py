"""Writes the models, inputs and expected outputs that tests and benchmarks read."""
