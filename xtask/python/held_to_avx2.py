"""Importing this hides AVX-512 from what the process, and any that it forks, loads afterwards."""

import processor

processor.hold_to_avx2()
