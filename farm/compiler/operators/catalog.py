"""Lists the operators, and checks the shapes and options that each takes. It imports no framework."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from farm.canonical import Json
from farm.errors import InputError, suggestion
from farm.hardware.classes import HardwareClass
from farm.records.labels import normalize_dtype

_WINDOW = {"kernel_size": None, "stride": 1, "padding": 0, "dilation": 1}
# This gives the keys of each operator's shape, with their defaults. A key whose default is None is required.
SHAPE_KEYS: dict[str, dict[str, Any]] = {
    "dense": dict.fromkeys(("m", "n", "k")),
    "batch_matmul": dict.fromkeys(("batch", "m", "n", "k")),
    "conv2d": dict.fromkeys(("batch", "in_channels", "out_channels", "height", "width")) | _WINDOW,
    "depthwise_conv2d": dict.fromkeys(("batch", "channels", "height", "width")) | _WINDOW,
    "softmax": dict.fromkeys(("m", "n")),
    "layer_norm": {"m": None, "n": None, "eps": 1e-5},
}
ACTIVATIONS = ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh")
_DTYPES = ("float32", "bfloat16", "float16", "int8", "uint8")
_LARGEST_TENSOR = 2**31 - 1  # elements, since schedules index with int32


@dataclass(frozen=True)
class Operator:
    """Describes one operator completely: its kind, shape, dtype, bias and activation.

    The fields are stored, in databases and in pulled folders, so their names and meanings must not change.
    """

    op: str
    shape: Json  # with every key, and a pair for each key of the window
    dtype: str
    bias: bool
    activation: str | None
    # VNNI multiplies unsigned by signed bytes. An `unsigned` kernel therefore adds 128 to x, and takes a further
    # argument, -128 * sum(weight) for each feature, which it adds to the result.
    unsigned: bool = False

    def to_json(self) -> Json:
        return asdict(self)

    def suited_to(self, hardware: HardwareClass) -> "Operator":
        """Returns the form of the operator for that hardware, which is `unsigned` where it can use VNNI."""
        uses_vnni = "vnni" in hardware.features and self.op in ("dense", "conv2d")
        return replace(self, unsigned=uses_vnni and self.dtype == "int8")

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def is_convolution(self) -> bool:
        return self.op.endswith("conv2d")

    @property
    def output_dtype(self) -> str:
        return "int32" if self.is_integer else self.dtype

    def arguments(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Returns the shape and dtype of each tensor that PyTorch's own function takes, in its order.

        Images are NCHW here. Where x is uint8, the other operand is int8.
        """
        s = self.shape
        if self.is_convolution:
            channels = s.get("in_channels") or s["channels"]
            x = (s["batch"], channels, s["height"], s["width"])
            weight = (self.features, channels if self.op == "conv2d" else 1, *s["kernel_size"])
            shapes = {"x": x, "weight": weight}
        elif self.op == "batch_matmul":
            shapes = {"x": (s["batch"], s["m"], s["k"]), "y": (s["batch"], s["k"], s["n"])}
        elif self.op == "dense":
            shapes = {"x": (s["m"], s["k"]), "weight": (s["n"], s["k"])}
        else:
            shapes = {"x": (s["m"], s["n"])} | ({"weight": (s["n"],)} if self.op == "layer_norm" else {})
        arguments = {
            name: (shape, self.dtype if name == "x" else self.dtype.removeprefix("u")) for name, shape in shapes.items()
        }
        return arguments | ({"bias": ((self.features,), self.output_dtype)} if self.bias else {})

    @property
    def features(self) -> int:
        """Returns the extent of the output's last axis, which is also the length of the bias."""
        return int(self.shape.get("n") or self.shape.get("out_channels") or self.shape["channels"])

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Returns the shape of the output as the kernel writes it, so an image is NHWC."""
        batch = (self.shape["batch"],) if "batch" in self.shape else ()
        return (*batch, *(self.output_size if self.is_convolution else (self.shape["m"],)), self.features)

    @property
    def output_size(self) -> tuple[int, ...]:
        """Returns the height and width of a convolution's output."""
        axes = zip((self.shape["height"], self.shape["width"]), *(self.shape[key] for key in _WINDOW), strict=True)
        return tuple((size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in axes)


def operator(
    op: str, shape: Json, dtype: Any = "float32", bias: bool | None = None, activation: Any = None
) -> Operator:
    """Makes an operator from what a user wrote. Raises InputError if that is not valid."""
    if op not in SHAPE_KEYS:
        raise InputError(f"unknown op {op!r}{suggestion(op, SHAPE_KEYS)} (there are {', '.join(SHAPE_KEYS)})")
    bias = op == "layer_norm" if bias is None else bias
    result = Operator(op, _full_shape(op, shape), dtype_named(dtype), bias, activation_named(activation))
    if op == "softmax" and (result.bias or result.activation):
        raise InputError("softmax takes no bias and no activation")
    if result.is_integer and op in ("softmax", "layer_norm"):
        raise InputError(f"{op} needs dtype float32, bfloat16 or float16, not {result.dtype}")
    if result.is_integer and result.activation not in (None, "relu"):
        raise InputError(f"the only activation for dtype {result.dtype} is relu, not {result.activation}")
    if result.is_convolution and min(result.output_size) < 1:
        raise InputError(f"shape {shape}: the kernel is larger than the padded input")
    tensors = [extents for extents, _ in result.arguments().values()] + [result.output_shape]
    if any(math.prod(extents) > _LARGEST_TENSOR for extents in tensors):
        raise InputError(f"shape {shape}: a tensor would have over {_LARGEST_TENSOR:,} elements")
    return result


def dtype_named(spelling: Any) -> str:
    """Returns the standard name for a spelling such as "fp16" or torch.half. Raises InputError for an unknown one."""
    if (name := normalize_dtype(spelling)) in _DTYPES:
        return name
    raise InputError(f"unknown dtype {str(spelling)!r} (there are {', '.join(_DTYPES)})")


def activation_named(spelling: Any) -> str | None:
    """Returns the standard name of an activation, or None for no activation. Raises InputError for an unknown one."""
    name = str(spelling).strip().lower()
    if name in ("none", "identity"):
        return None
    if name not in ACTIVATIONS:
        raise InputError(f"unknown activation {spelling!r} (there are {', '.join(ACTIVATIONS)})")
    return name


def _full_shape(op: str, shape: Json) -> Json:
    """Checks a shape, and fills in its defaults."""
    keys = SHAPE_KEYS[op]
    problems = [f"unknown key {key!r}" for key in shape if key not in keys]
    problems += [f"{key} is missing" for key, default in keys.items() if default is None and key not in shape]
    if problems:
        expected = ", ".join(key if default is None else f"{key} (default {default})" for key, default in keys.items())
        raise InputError(f"shape {shape}: {', '.join(problems)}; {op} takes {expected}")
    try:
        return {key: _value(key, shape.get(key, default)) for key, default in keys.items()}
    except ValueError as error:
        raise InputError(f"shape {shape}: {error}") from None


def _value(key: str, value: Any) -> Any:
    """Checks one value of a shape, and returns it in its standard form, which is a pair for a key of the window."""
    if key == "eps":
        try:
            eps = float(str(value))  # YAML reads 1e-6 as text
        except ValueError:
            eps = math.nan
        if not 0 < eps < 1:
            raise ValueError(f"eps should be a number between 0 and 1, not {value!r}")
        return eps
    is_pair = key in _WINDOW and isinstance(value, list | tuple) and len(value) == 2
    numbers = list(value) if is_pair else [value, value]
    least = 0 if key == "padding" else 1
    if not all(type(number) is int and number >= least for number in numbers):
        wanted = "a non-negative integer" if key == "padding" else "a positive integer"
        raise ValueError(f"{key} should be {wanted}{' or two' if key in _WINDOW else ''}, not {value!r}")
    return numbers if key in _WINDOW else value
