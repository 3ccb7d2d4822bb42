"""`python -m tachylite`: starts the interpreter again, with Tachylite in onnxruntime's place.

A new interpreter gives the program its own `__main__`, `sys.argv` and tracebacks, as `python` does.
"""

import os
import subprocess
import sys

from tachylite._stand_in import export_to_children

USAGE = """\
usage: python -m tachylite (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]

Runs a program, and the processes that it starts, with Tachylite in place of onnxruntime.
TACHYLITE_TARGETS and TACHYLITE_PRECISION override the program's providers and types."""


def interpreter_options() -> list[str]:
    """What came before `-m tachylite`, whose `m` may end a group of letters, as in `-um`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    group = options.pop() if last == "tachylite" else last.removesuffix("tachylite")
    return options if group == "-m" else [*options, group.removesuffix("m")]


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in ([], ["-h"], ["--help"]):
        print(USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    if sys.flags.ignore_environment:
        sys.exit("python -m tachylite works through PYTHONPATH, which -E and -I turn off")
    export_to_children()
    command = [sys.executable, *interpreter_options(), *arguments]
    if sys.platform == "win32":
        # There `exec` would return to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main()
