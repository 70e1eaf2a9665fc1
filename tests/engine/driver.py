"""The engine as a process that takes and gives PyTorch tensors. `tests/driver` is the other end."""

import json
import struct
import subprocess

import torch

from devices import built

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "bool": torch.bool,
}
FLOAT8 = {
    f"f8{kind}": getattr(torch, f"float8_{kind}") for kind in ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
}
ALL_DTYPES = DTYPES | FLOAT8 | {"c32": torch.complex32, "c64": torch.complex64, "c128": torch.complex128}


def storage_of(tensor, dtype=None):
    """Its whole storage, as a vector."""
    return torch.empty(0, dtype=dtype or tensor.dtype).set_(tensor.untyped_storage())


def encode(value, written=False):
    if torch.is_tensor(value):
        return {
            "dtype": encode(value.dtype)["dtype"],
            "shape": value.shape,
            "strides": value.stride(),
            "offset": value.storage_offset(),
            "bytes": storage_of(value, torch.uint8).numpy().tobytes().hex(),
            "leaf": value.requires_grad,
            "written": written,
        }
    if isinstance(value, list | tuple):
        return [encode(item, written) for item in value]
    if isinstance(value, float):
        return {"float": struct.unpack("Q", struct.pack("d", value))[0]}
    if isinstance(value, complex):
        return encode(value.real) | {"imaginary": encode(value.imag)["float"]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    return value


def decode(value):
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return struct.unpack("d", struct.pack("Q", value["float"]))[0]
    data, dtype = bytearray.fromhex(value["bytes"]), ALL_DTYPES[value["dtype"]]
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(value["shape"])


class Engine:
    def __init__(self):
        program = built("build", "--workspace", "--example=test-driver")
        self.process = subprocess.Popen(
            [program, torch.__version__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        )
        listed = json.loads(self.process.stdout.readline())
        # For each op: each parameter's name, whether it is a keyword, and a list that holds its default if any.
        self.schemas = {name: decode(parameters) for name, parameters in listed.items()}
        # The ops that are there only for PyTorch's traces, and have no derivatives.
        self.replayed = set(json.loads(self.process.stdout.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()

    def call(self, name, arguments, *, written=(), seeds=None, second_seeds=None, seed=None):
        """The answer has `values`, then with `seeds` each stage of gradients, and after the last that worked `error`.

        `values` are the results, and then the `written` arguments. Gradients are those of the tensors that require one.
        """
        request = {
            "call": name,
            "arguments": [(key, encode(value, key in written)) for key, value in arguments.items()],
            "seeds": encode(seeds),
            "second_seeds": encode(second_seeds),
            "seed": seed,
        }
        print(json.dumps(request), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the engine panicked in {name} on {arguments}"
        answer = json.loads(line)
        assert answer.pop("leaked") == 0, f"{name} leaked memory on {arguments}"
        return {stage: decode(value) for stage, value in answer.items()}

    def values(self, name, arguments, **options):
        answer = self.call(name, arguments, **options)
        assert "error" not in answer, answer["error"]
        return answer["values"]
