"""What the benchmarks share: the engines, their rounds, and the tables of results."""
