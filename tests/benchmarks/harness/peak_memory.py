"""Runs a command, and then prints a line with its peak resident memory in bytes.

A child's peak starts from its parent's, so the parent has to be a process as small as this one.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    status = subprocess.call(sys.argv[2:], timeout=float(sys.argv[1]))
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"\n{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit}")
    sys.exit(status)
