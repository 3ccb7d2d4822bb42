"""The inside of a session: from feeds to native calls, through forks and pickles."""

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tachylite import _native
from tachylite._arrays import to_tensor, to_value
from tachylite._errors import InvalidArgument, InvalidValue
from tachylite._options import RunOptions
from tachylite._ports import describe, describe_outputs
from tachylite._profile import Profile
from tachylite._settings import TARGETS_ENTRY, Settings

if TYPE_CHECKING:
    from concurrent.futures import Executor

Feed = Mapping[str, object]

Source = bytes | str | tuple[str, int]
"""A model's contents, its path, or its path and the digest of what its files must hold."""


class Variant:
    """A native session, and what converting a feed needs to know about its inputs."""

    def __init__(self, session: _native.Session) -> None:
        self.session = session
        ports = session.inputs()
        self.ports = [(port.name, port.dtype, port.containers) for port in ports]
        self.names = frozenset(port.name for port in ports)
        self.required = frozenset(port.name for port in ports if not port.is_optional)

    def check_complete(self, feed: Feed) -> None:
        if not self.required <= feed.keys():
            missing = sorted(self.required - feed.keys())
            raise InvalidValue(f"the required inputs {missing} are missing from {list(feed)}")

    def in_order(self, feed: Feed) -> "list[_native.Input]":
        self.check_complete(feed)
        return [
            to_value(feed.get(name), dtype, containers)
            if containers
            else to_tensor(feed[name], dtype)
            for name, dtype, containers in self.ports
        ]


class Runner:
    """Holds all that a session changes, so that a subclass's attributes cannot clash with it."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source: Source | None = source
        self.profile: Profile | None = None
        self.adopt(_native.Session(source, settings))
        if settings.config.initializers or settings.config.external_files:
            # The source alone does not give this model again.
            self.source = None
        config = replace(settings.config, initializers={}, external_files={})
        self.settings = replace(settings, config=config)
        self.positions = {port.name: number for number, port in enumerate(self.outputs)}
        self.pasts = self.native.pasts()
        self.all_positions = list(range(len(self.outputs)))
        self.defaults = frozenset(port.name for port in self.native.defaults())

    def adopt(self, session: _native.Session) -> None:
        self.plain = Variant(session)
        self.inputs = [describe(port) for port in session.inputs()]
        self.outputs = describe_outputs(session)
        # One for each set of initializers that runs have overridden.
        self.variants = {frozenset[str](): self.plain}
        self.executor: Executor | None = None
        self.main_thread = threading.main_thread().ident
        self.process = os.getpid()

    @property
    def native(self) -> _native.Session:
        self.survive_fork()
        return self.plain.session

    def survive_fork(self) -> None:
        """A forked process has none of its parent's threads, so it compiles the model again."""
        if self.process != os.getpid():
            self.adopt(self.plain.session.reopened())

    def calibrate(self, feeds: Iterable[Feed]) -> None:
        self.adopt(self.native.calibrated([self.plain.in_order(feed) for feed in feeds]))
        self.source = None

    def retargeted(self, providers: list[tuple[str, dict[str, str]]]) -> "Runner":
        """A new runner, since copies of a session share this one."""
        config = self.settings.config
        entries = {key: value for key, value in config.entries.items() if key != TARGETS_ENTRY}
        config = replace(config, providers=providers, entries=entries)
        other = object.__new__(Runner)
        vars(other).update(vars(self), settings=replace(self.settings, config=config))
        other.adopt(self.plain.session.retargeted(other.settings))
        return other

    def __reduce__(self) -> tuple[object, ...]:
        session = self.plain.session
        if self.source is None or session.files_have_changed():
            import tempfile

            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder) / "model.tachy"
                session.save(str(file))
                return Runner, (file.read_bytes(), self.settings)
        if isinstance(self.source, str) and (digest := session.digest()) is not None:
            self.source = self.source, digest
        return Runner, (self.source, self.settings)

    def check_inputs(self, names: Iterable[str]) -> None:
        known = self.plain.names
        if unknown := [name for name in names if name not in known and name not in self.defaults]:
            raise InvalidArgument(f"no inputs {unknown}: the model has {sorted(known)}")

    def variant(self, feed: Feed) -> Variant:
        self.plain.check_complete(feed)
        self.check_inputs(feed)
        overridden = self.defaults.intersection(feed)
        if overridden not in self.variants:
            session = self.plain.session.without_defaults(sorted(overridden))
            self.variants[overridden] = Variant(session)
        return self.variants[overridden]

    def run(
        self,
        names: Iterable[str] | None,
        feed: Feed,
        options: RunOptions | None,
        places: "Sequence[_native.Place] | None" = None,
    ) -> "list[_native.Output]":
        self.survive_fork()
        variant = self.plain
        if not variant.names.issuperset(feed):
            # As in onnxruntime, `None` stands for no entry, if the model can do without one.
            feed = {
                name: it for name, it in feed.items() if it is not None or name in variant.names
            }
            variant = self.variant(feed)
        inputs = variant.in_order(feed)
        try:
            positions = [self.positions[name] for name in names] if names else self.all_positions
        except KeyError as name:
            known = list(self.positions)
            raise InvalidArgument(f"no output {name}: the model has {known}") from None
        cancellation = options._cancellation if options else None
        is_main = threading.get_ident() == self.main_thread
        if (profile := self.profile) is None:
            return variant.session.run(inputs, positions, places, cancellation, is_main, None)
        start, kernels = time.time_ns(), list[tuple[str, str, str, float]]()
        outputs = variant.session.run(inputs, positions, places, cancellation, is_main, kernels)
        profile.add_run(start, kernels)
        return outputs

    def background(self) -> "Executor":
        """The threads of `run_async`, for which the interpreter waits at exit."""
        self.survive_fork()
        if self.executor is None:
            from concurrent.futures import ThreadPoolExecutor

            self.executor = ThreadPoolExecutor(os.cpu_count(), "tachylite")
        return self.executor
