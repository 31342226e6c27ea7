"""The records that a graph is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class DeviceOption:
    """Where an operator is meant to run, such as `DeviceOption("gpu", 1)`. It compares by value."""

    device_type: str
    device_id: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.device_type, str):
            raise TypeError(f"device_type must be a name such as 'gpu', not {self.device_type!r}.")
        if not isinstance(self.device_id, int):
            raise TypeError(f"device_id must be an integer, not {self.device_id!r}.")

    def __str__(self) -> str:
        return f"{self.device_type}:{self.device_id}"


class GradientSlice(NamedTuple):
    """A sparse gradient: the names of a blob of row indices and of the rows to add there."""

    indices: str
    values: str


@dataclass(frozen=True, slots=True)
class Operator:
    """One step of a graph. It compares by value, over all fields and in order.

    Attributes:
        type: What the operator does. Makers and kernels are looked up by it.
        inputs: The names of the blobs that it reads.
        outputs: The names of the blobs that it writes, after it has read.
        name: A label for the reader.
        device_option: Where it is meant to run.
        arguments: Its constants as (key, value) pairs. Lists and arrays are kept as tuples.
    """

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    name: str = ""
    device_option: DeviceOption | None = None
    arguments: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.type, str):
            raise TypeError(f"An operator's type must be a name such as 'Mul', not {self.type!r}.")
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}.")
        if not isinstance(self.device_option, DeviceOption | None):
            raise TypeError(
                f"device_option must be a DeviceOption or None, not {self.device_option!r}."
            )
        object.__setattr__(self, "inputs", blob_names(self.inputs, "inputs"))
        object.__setattr__(self, "outputs", blob_names(self.outputs, "outputs"))
        object.__setattr__(self, "arguments", _frozen(list(dict(self.arguments).items())))

    def __str__(self) -> str:
        reads = ", ".join([*self.inputs, *(f"{key}={value!r}" for key, value in self.arguments)])
        device = f" on {self.device_option}" if self.device_option else ""
        return f"{self.type}({reads}) -> {', '.join(self.outputs) or '()'}{device}"


Gradient = str | GradientSlice
Maker = Callable[
    [Operator, list[Any]], tuple[Sequence[Operator] | Operator | None, Sequence[Gradient | None]]
]
Seeds = Mapping[str, Gradient | None]


def create_operator(
    operator_type: str,
    inputs: str | Sequence[str],
    outputs: str | Sequence[str],
    *,
    name: str = "",
    device_option: DeviceOption | None = None,
    **arguments: Any,
) -> Operator:
    """An operator that reads the blobs `inputs` and writes the blobs `outputs`.

    Args:
        operator_type: What the operator does, such as `"Mul"`.
        inputs: A name, or a list or tuple of names.
        outputs: Likewise. A name that is also an input makes the operator in-place.
        name: A label for the reader.
        device_option: Where it is meant to run.
        **arguments: Constants, which its kernel receives by keyword.
    """
    reads, writes = blob_names(inputs, "inputs"), blob_names(outputs, "outputs")
    return Operator(operator_type, reads, writes, name, device_option, tuple(arguments.items()))


def blob_names(names: Any, argument: str) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return tuple(names)
    raise TypeError(f"{argument} must be a blob name or a list or tuple of names, not {names!r}.")


def is_gradient(value: Any) -> bool:
    if isinstance(value, GradientSlice):
        return all(isinstance(name, str) for name in value)
    return isinstance(value, str)


def parts(gradient: Gradient) -> tuple[str, ...]:
    """The one name of a dense gradient, or the two of a sparse one."""
    return (gradient,) if isinstance(gradient, str) else gradient


def joined(names: Sequence[str]) -> Gradient:
    """The inverse of `parts`."""
    return names[0] if len(names) == 1 else GradientSlice(*names)


def _frozen(value: Any) -> Any:
    # Arrays compare entry by entry and lists cannot be hashed; tuples suit a value.
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
