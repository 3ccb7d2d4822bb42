"""I/O binding: inputs and outputs that are named before a run, and stay where they are."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tachylite import _memory, _native, _types
from tachylite._arrays import Buffer, from_value
from tachylite._devices import OrtDevice
from tachylite._errors import InvalidArgument, InvalidValue
from tachylite._options import RunOptions
from tachylite._types import TypeLike
from tachylite._values import BY_HANDLE, OrtValue, describe

if TYPE_CHECKING:
    from tachylite._session import InferenceSession


def value_at(
    device: OrtDevice, element_type: TypeLike, shape: Sequence[int], pointer: int
) -> OrtValue:
    kind = _types.element_type(element_type)
    value = BY_HANDLE.get(pointer)
    if value is None and (device._name == "cpu" or 0 in shape):
        return OrtValue(_memory.array_at(pointer, kind, shape))
    if value is None:
        raise InvalidArgument(
            f"Vulkan cannot use the {device._name} pointer {pointer:#x}: bind memory on the CPU, "
            "or the data_ptr() of an OrtValue that is alive"
        )
    if (value._tensor.dtype, value.shape()) != (kind.dtype, list(shape)):
        wanted = f"{kind.dtype}{list(shape)}"
        raise InvalidArgument(f"a GPU's {describe(value._tensor)} cannot be bound as {wanted}")
    return value


def on_host(value: object) -> object:
    """A copy that shares no memory with the value."""
    if isinstance(value, list):
        return [on_host(item) for item in value]
    if isinstance(value, np.ndarray | dict):
        return value.copy()
    return value.numpy() if isinstance(value, Buffer) else value


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. One thread may use it at a time.

    An input is read when the model runs, not when it is bound. An output is written after every
    input has been read, so the two may share memory.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._runner = session._sess
        self._inputs: dict[str, object] = {}
        # A value to write to, or the device on which each run makes a new one.
        self._outputs: dict[str, OrtValue | OrtDevice] = {}
        self._results: dict[str, OrtValue] = {}

    @property
    def _iobinding(self) -> "IOBinding":
        """onnxruntime wraps a compiled class, which some programs reach for."""
        return self

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        """Binds anything that `run` takes. An array that is not contiguous is copied now."""
        self._runner.check_inputs([name])
        if isinstance(arr_on_cpu, np.ndarray):
            arr_on_cpu = np.asarray(arr_on_cpu, order="C")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int | None,
        element_type: TypeLike,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds contiguous memory, which the caller must keep alive."""
        device = OrtDevice.make(device_type, device_id)
        self.bind_cpu_input(name, value_at(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Has each run write an output into a value of its type and shape."""
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int | None = 0,
        element_type: TypeLike | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Has each run make an output on a device, or write it to memory that the caller keeps."""
        device = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name], self._results[name] = device, OrtValue(None)
        elif element_type is None or shape is None:
            raise InvalidValue("a buffer_ptr needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, value_at(device, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were first bound."""
        return list(self._results.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [on_host(value._held) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Every copy has ended by the time that its call returns, so there is nothing to do."""

    synchronize_outputs = synchronize_inputs

    def _place(self, name: str) -> "_native.Place":
        output = self._outputs[name]
        if (output._device if isinstance(output, OrtValue) else output)._name != "cpu":
            return "device"
        past = self._inputs.get(self._runner.pasts.get(name, ""))
        if not isinstance(past, OrtValue | np.ndarray) or not isinstance(output, OrtValue):
            return "host"
        past = OrtValue(past)
        is_shared = (past.data_ptr(), past.shape()) == (output.data_ptr(), output.shape())
        return "in place" if is_shared else "host"

    def _run(self, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        places = [self._place(name) for name in self._outputs]
        values = self._runner.run(self._outputs, self._inputs, options, places)
        made, writes = {}, []
        for (name, bound), place, value in zip(self._outputs.items(), places, values, strict=True):
            result = from_value(value)
            if isinstance(bound, OrtDevice):
                made[name] = OrtValue(result, device=bound)
                continue
            # The rest of a shared buffer stays as it is.
            part = (
                OrtValue(bound.numpy()[*map(slice, result.shape)]) if place == "in place" else bound
            )
            check_fit(name, OrtValue(result)._tensor, part._tensor)
            writes.append((part, result))
        for part, result in writes:
            part.update_inplace(result)
        self._results.update(made)


def check_fit(name: str, result: np.ndarray | Buffer, place: np.ndarray | Buffer) -> None:
    if (result.dtype, result.shape) != (place.dtype, place.shape):
        raise InvalidArgument(
            f"the output {name!r} is {describe(result)}, but is bound to {describe(place)}"
        )


SessionIOBinding = IOBinding
