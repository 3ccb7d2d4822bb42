"""Sessions."""

import copy
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from numpy.typing import ArrayLike

from tachylite._arrays import Buffer, from_value, to_tensor
from tachylite._binding import IOBinding
from tachylite._devices import OrtEpDevice, OrtMemoryInfo, ep_device
from tachylite._environment import without_effect
from tachylite._errors import InvalidArgument, InvalidValue, ModelLoadCanceled
from tachylite._optimized import write_optimized
from tachylite._options import GraphOptimizationLevel, Provider, RunOptions, SessionOptions
from tachylite._ports import ModelMetadata, NodeArg, describe
from tachylite._profile import Profile
from tachylite._runner import Feed, Runner
from tachylite._settings import (
    PRECISION_ENTRY,
    TARGETS_ENTRY,
    Config,
    ProviderOptions,
    Settings,
    provider_list,
    target_list,
)
from tachylite._state import State, named_tensors
from tachylite._types import TypeLike
from tachylite._values import OrtValue

T = TypeVar("T")


class Attribute(Generic[T]):
    """A property that a subclass may overwrite, as it may onnxruntime's plain attributes."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type) -> T:
        return cast(T, self) if instance is None else self.compute(instance)


class InferenceSession:
    """A model, compiled for its targets as shapes come. Threads may share it; it can be pickled.

    A saved model brings its own settings, and those that are given here replace them.

    Args:
        path_or_bytes: an ONNX file or a saved model, or its contents.
        sess_options: threads, optimisation and fixed dimensions, as onnxruntime takes them.
        providers: the CPU if `CPUExecutionProvider` comes first, or else the best device.
        provider_options: a dictionary for each provider, in which `device_id` picks the GPU.
        targets: instead of providers, `"gpu,cpu"` or `["gpu", "cpu"]`, say. Each must be there.
        precision: `"f32"`, `"f16"`, `"bf16"`, `"int8"` or `"int4"`, instead of the model's own.
        keep_precision: the names of nodes that stay in the model's own types.
        calibration: typical feeds, with which `"int8"` quantises activations as well as weights.
        offload_copy: with `False`, a GPU takes and gives `Buffer`s instead of arrays.
        weight_budget: the most bytes of weights that each GPU may hold.
        pin_nodes: for names of nodes, the position in `targets` to run them on.
        pin_operators: the same for types of operators.
        kwargs: as in onnxruntime, any other keyword is accepted.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        targets: str | Sequence[str] | None = None,
        precision: str | None = None,
        keep_precision: Sequence[str] = (),
        calibration: Iterable[Feed] | None = None,
        offload_copy: bool | None = None,
        weight_budget: int | None = None,
        pin_nodes: Mapping[str, int] | None = None,
        pin_operators: Mapping[str, int] | None = None,
        **kwargs: Any,  # noqa: ANN401
    ) -> None:
        start = time.time_ns()
        if targets is not None and providers:
            raise InvalidArgument("give providers or targets, not both")
        options = sess_options or SessionOptions()
        own = {TARGETS_ENTRY: target_list(targets), PRECISION_ENTRY: precision}
        config = Config(
            providers=provider_list(providers, provider_options)
            or provider_list(options._providers, None),
            entries=options._entries | {key: it for key, it in own.items() if it is not None},
            threads=options.intra_op_num_threads,
            unoptimized=options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL,
            dims=dict(options._dims),
            denoted_dims=dict(options._denoted_dims),
            initializers={name: to_tensor(it) for name, it in options._initializers.items()},
            external_files=options._external_files,
            libraries=list(options._libraries),
        )
        settings = Settings(
            config=config,
            keep_precision=copy.copy(keep_precision),
            offload_copy=offload_copy,
            weight_budget=weight_budget,
            pin_nodes=dict(pin_nodes or {}),
            pin_operators=dict(pin_operators or {}),
        )
        # Libraries read these of onnxruntime's private attributes, and the properties below.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options
        # A pickle may be opened in another folder.
        source = (
            str(Path(self._model_path).absolute()) if self._model_path else self._model_bytes or b""
        )
        self._sess = Runner(source, settings)
        if options._is_load_cancelled:
            raise ModelLoadCanceled("loading was cancelled")
        if calibration is not None:
            self._sess.calibrate(calibration)
        if options.optimized_model_filepath:
            disabled = kwargs.get("disabled_optimizers") or ()
            write_optimized(source, self._sess.native, options, disabled)
        if options.enable_profiling:
            self._sess.profile = Profile(options.profile_file_prefix, start)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all. Nothing is computed that they do not need.

        Sequences are lists, maps are dictionaries, and empty optionals are `None`. Inputs are read
        where they are, so they must not be written until this returns. Ctrl-C stops the run, and
        the session can be used again.
        """
        return list(map(from_value, self._sess.run(output_names, input_feed, run_options)))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the outputs are `OrtValue`s."""
        outputs = self._sess.run(output_names, input_dict_ort_values, run_options)
        return [OrtValue(from_value(output)) for output in outputs]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`.

        The error is the message of a failure, or else empty.
        """
        self._sess.plain.check_complete(input_feed)
        runner, names, feed = self._sess, list(output_names or ()), dict(input_feed)

        def job() -> None:
            try:
                outputs, message = list(map(from_value, runner.run(names, feed, run_options))), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        # Asking for the result logs whatever the callback raises.
        runner.background().submit(job).add_done_callback(lambda future: future.result())

    def io_binding(self) -> IOBinding:
        """An empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Computes the bound outputs from the bound inputs."""
        if iobinding._runner is not self._sess:
            raise InvalidValue("the binding belongs to another session")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: TypeLike,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A tensor of zeros, which any session takes."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def cache_pairs(self) -> list[tuple[str, str]]:
        """The names of each output and input that make up a language model's KV cache."""
        return self._sess.plain.session.cache_pairs()

    def new_state(self, pairs: Iterable[tuple[str, str]] | None = None) -> State:
        """An empty state, from (output, input) pairs of names. The default is `cache_pairs()`."""
        return State(self._sess.native, self.cache_pairs() if pairs is None else list(pairs))

    def run_with_state(self, state: State, input_feed: Feed) -> dict[str, Any]:
        """Runs on a state and the other inputs. Returns the outputs that the state does not keep.

        A run that fails leaves the state as it was. Ctrl-C waits for the run to end.
        """
        checked, session = state._checked, self._sess.native
        outputs = checked.run(session, named_tensors(input_feed, session))
        return {name: from_value(value) for name, value in outputs}

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        return list(self._sess.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may leave out."""
        return [describe(port) for port in self._sess.plain.session.defaults()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order that `run` gives them, with the shapes that can be inferred."""
        return list(self._sess.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._sess.plain.session.metadata())

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The kinds of device that are in use."""
        return [name for name, _ in self._sess.plain.session.providers()]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each provider in use, its `device_id` if it has one."""
        return dict(self._sess.plain.session.providers())

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: ProviderOptions | None = None,
    ) -> None:
        """Compiles the model again for other providers."""
        self._sess = self._sess.retargeted(provider_list(providers, provider_options))

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        """For each input, the session's first device."""
        name, options = self._sess.plain.session.providers()[0]
        return [ep_device(name, int(options.get("device_id", 0)))] * len(self._sess.inputs)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [device.memory_info() for device in self.get_input_epdevices()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [ep_device(self.get_providers()[0]).memory_info()] * len(self._sess.outputs)

    def end_profiling(self) -> str:
        """Stops profiling and writes the trace. Returns its path, or "" if there is none."""
        profile, self._sess.profile = self._sess.profile, None
        if profile is None:
            return ""
        profile.end()
        return profile.path

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.profile.start if self._sess.profile else 0

    def get_tuning_results(self) -> list[object]:
        """onnxruntime's kernels have none here."""
        return []

    # Any fallback is decided when the model is compiled, and is reported.
    enable_fallback = disable_fallback = without_effect
    set_tuning_results = set_ep_dynamic_options = release_captured_graph = without_effect

    _providers = Attribute(get_providers)
    _provider_options = Attribute(get_provider_options)
    _inputs_meta = Attribute(get_inputs)
    _outputs_meta = Attribute(get_outputs)
    _model_meta = Attribute(get_modelmeta)

    @Attribute
    def targets(self) -> list[str]:
        """The targets that are in use, such as `["gpu:0", "cpu"]`."""
        return self._sess.plain.session.targets()

    def plans(self) -> list[str]:
        """Each plan compiled so far: its regions, why each is on its target, and its IR."""
        variants = list(self._sess.variants.values())
        return [plan for variant in variants for plan in variant.session.plans()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with its settings and plans as one file, which opens on any machine."""
        self._sess.plain.session.save(os.fspath(path))

    def upload(self, array: ArrayLike, target_id: int = 0) -> Buffer:
        """Copies an array to the device of one of the targets."""
        return Buffer(self._sess.native.upload(target_id, to_tensor(array)))
