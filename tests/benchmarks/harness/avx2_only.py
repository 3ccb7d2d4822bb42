"""Importing this hides AVX-512 from what the process, and any that it forks, loads afterwards."""

from benchmarks.harness import processor

processor.hide_avx512()
