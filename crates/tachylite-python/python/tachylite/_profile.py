"""Profiles in Chrome's trace format, with the events that onnxruntime's tools look for."""

import json
import os
import threading
import time
import weakref
from datetime import datetime
from pathlib import Path

from tachylite import _native

MAX_EVENTS = 1_000_000

Event = dict[str, object]


def write(path: Path, events: list[Event], process: int) -> None:
    if process == os.getpid():
        path.write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")


class Profile:
    """The events of a session. `end` writes them, and so does the end of the session."""

    def __init__(self, prefix: str, start: int) -> None:
        self.start = start
        # Sessions that start in the same millisecond must not share a file.
        self.path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self.events: list[Event] = []
        self.end = weakref.finalize(
            self, write, Path(self.path).absolute(), self.events, os.getpid()
        )
        self.add("Session", "session_initialization", start, time.time_ns() - start, {})

    def add(self, category: str, name: str, start: int, duration: int, details: Event) -> None:
        if len(self.events) < MAX_EVENTS:
            when = {"ts": (start - self.start) // 1000, "dur": round(duration / 1000)}
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self.events.append(
                {"cat": category, **where, **when, "ph": "X", "name": name, "args": details}
            )

    def add_run(self, start: int, kernels: "list[_native.Kernel]") -> None:
        """The engine times kernels but not the gaps between them, so they are laid end to end."""
        end = time.time_ns()
        now = max(start, end - round(sum(seconds for *_, seconds in kernels) * 1e9))
        for kernel, node, target, seconds in kernels:
            operator, _, name = node.partition(" ")
            is_gpu = target.startswith("gpu")
            details: Event = {
                "op_name": operator or kernel,
                "provider": _native.GPU_PROVIDER if is_gpu else _native.CPU_PROVIDER,
                "kernel": kernel,
            }
            name, duration = name[1:-1] or operator or kernel, round(seconds * 1e9)
            self.add("Node", f"{name}_kernel_time", now, duration, details)
            now += duration
        self.add("Session", "model_run", start, end - start, {})
