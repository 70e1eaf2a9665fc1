"""Tensors as a trace sees them: strided views of storages. Recording and replay must take them apart alike."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "u16": torch.uint16,
    "i16": torch.int16,
    "u32": torch.uint32,
    "i32": torch.int32,
    "u64": torch.uint64,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e4m3fnuz": torch.float8_e4m3fnuz,
    "f8e5m2": torch.float8_e5m2,
    "f8e5m2fnuz": torch.float8_e5m2fnuz,
    "f8e8m0fnu": torch.float8_e8m0fnu,
    "c32": torch.complex32,
    "c64": torch.complex64,
    "c128": torch.complex128,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_capturing() -> bool:
    """While a CUDA graph is captured, ops do not run, and waiting for the device is an error."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def free_to_wait() -> Iterator[None]:
    """These ops may wait for a GPU, though the program has forbidden that."""
    with contextlib.ExitStack() as undo:
        if torch.cuda.is_initialized() and (mode := torch.cuda.get_sync_debug_mode()):
            torch.cuda.set_sync_debug_mode(0)
            undo.callback(torch.cuda.set_sync_debug_mode, mode)
        yield


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """No mode sees these ops, and they may wait."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), free_to_wait():
        yield


def is_plain(kind: type[torch.Tensor]) -> bool:
    """Whether tensors of this class hold their values in their own memory."""
    lazy = issubclass(kind, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not lazy


def inner_tensors(value: Any) -> Iterator[Any]:
    """The tensors that a wrapper holds, such as a DTensor's shard. Anything else is given as it is."""
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from filter(torch.is_tensor, inner_tensors(getattr(value, name)))
    else:
        yield value


def sparse_parts(tensor: torch.Tensor) -> tuple[str, list[int], bool, list[torch.Tensor]] | None:
    """A sparse tensor's layout, shape, whether it is coalesced, and its parts with the values last."""
    if not is_plain(type(tensor)) or tensor.is_meta:
        return None
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        coalesced = False
        if tensor.layout == torch.sparse_coo:
            coalesced, parts = tensor.is_coalesced(), [tensor._indices(), tensor._values()]
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        else:
            return None
    return str(tensor.layout).removeprefix("torch."), list(tensor.shape), coalesced, parts


def strided_tensors(value: Any) -> Iterator[torch.Tensor]:
    """The strided tensors in an op's result, in the order in which a trace lists them."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from strided_tensors(item)
    elif isinstance(value, torch.Tensor):
        if sparse := sparse_parts(value):
            yield from sparse[3]
        elif value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested):
            yield value


def view(
    storage: torch.UntypedStorage, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    return torch.empty(0, dtype=DTYPES[dtype], device=storage.device).set_(storage, offset, shape, strides)


def to_bytes(tensor: torch.Tensor) -> bytes:
    """In row-major order. This avoids NumPy, which may be missing and lacks some dtypes."""
    tensor = tensor.resolve_conj().resolve_neg().contiguous().cpu()
    if not tensor.nbytes:
        return b""
    # `ctypes.string_at` cuts its size to 32 bits.
    return bytes((ctypes.c_char * tensor.nbytes).from_address(torch._C.TensorBase.data_ptr(tensor)))


def from_bytes(data: bytes | bytearray) -> torch.Tensor:
    """A `uint8` tensor that owns a copy of the data."""
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    if data:
        ctypes.memmove(torch._C.TensorBase.data_ptr(tensor), bytes(data), len(data))
    return tensor


def device_among(arguments: Sequence[Any]) -> torch.device:
    """The device that an op with these arguments runs on."""
    named = (value for value in arguments if isinstance(value, torch.device))
    given = (value.device for value in arguments if isinstance(value, torch.Tensor) and not value.is_cpu)
    return next(named, None) or next(given, None) or torch.device("cpu")


def generator_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_generator_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def drawing_from(device: torch.device, state: torch.Tensor) -> Iterator[None]:
    """The device's own generator has this state for a while, and is then as it was."""
    if device.type == "cuda":
        # Setting its state would have cuDNN's RNNs seed their dropout anew. Exchanging it does not.
        generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
        put, present = generator.graphsafe_set_state, generator.graphsafe_get_state()
        put(torch.Generator(generator.device).set_state(state))
    else:
        put, present = functools.partial(set_generator_state, device), generator_state(device)  # type: ignore[assignment]
        put(state)  # type: ignore[arg-type]
    try:
        yield
    finally:
        put(present)


def describe_meta(tensor: torch.Tensor) -> tuple[str, list[int], list[int], int] | None:
    """The dtype, shape, strides and offset in bytes of a tensor on the meta device."""
    with torch._C.DisableTorchFunction():
        if not tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
            return None
        name = DTYPE_NAMES.get(tensor.dtype, "")
        return name, list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset()) * tensor.itemsize
