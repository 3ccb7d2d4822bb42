"""What the benchmarks of kernels and of precision measure."""
