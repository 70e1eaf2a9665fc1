"""PyTorch's errors for want of memory: reading its own, and making one for a limit."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import torch

from gradtape._machine import main_memory

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
# Apple's backend has meant the same by these, and "1EB" is the most that PyTorch names.
_OTHER_UNITS = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30, "EB": 1 << 60}
_SIZE = rf"(\d{{1,19}}(?:\.\d+)?) ?({'|'.join(_UNITS | _OTHER_UNITS)})"
_LARGEST = 2**63


class Refusal(NamedTuple):
    device: str | None
    requested: int
    """0 if the error does not say."""
    capacity: int | None
    free: int | None = None
    outside: int | None = None


def _size(pattern: str, message: str) -> int | None:
    found = re.search(pattern.replace("SIZE", _SIZE), message)
    return min(round(float(found[1]) * (_UNITS | _OTHER_UNITS)[found[2]]), _LARGEST) if found else None


def _as_size(count: int) -> str:
    unit = next((unit for unit, size in reversed(_UNITS.items()) if size <= count), "bytes")
    return f"{count} bytes" if unit == "bytes" else f"{count / _UNITS[unit]:.2f} {unit}"


def free_main_memory() -> int | None:
    """On Linux, which kills a process that takes too much. Other systems refuse it."""
    sizes = []
    with contextlib.suppress(OSError, ValueError, IndexError):
        sizes.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10)
        limit, usage = (Path("/sys/fs/cgroup", name).read_text() for name in ("memory.max", "memory.stat"))
        sizes.append(int(limit) - int(usage.split("anon ")[1].split()[0]))
    return min(sizes, default=None)


def _of_the_drivers_pool(device: str, message: str) -> Refusal:
    """Under `backend:cudaMallocAsync`."""
    total, free = _size(r"Device limit\s*: SIZE", message), _size(r"according to CUDA\): SIZE", message)
    requested, held = _size(r"Requested\s*: SIZE", message) or 0, _size(r"allocated\s*: SIZE", message) or 0
    allowed = _size(r"memory fraction\)\s*: SIZE", message)
    if allowed is not None and total is not None and allowed < total:
        return Refusal(device, requested, allowed, max(allowed - held, 0))
    return Refusal(device, requested, total, free)


def refusal_in(message: str) -> Refusal | None:
    if (requested := _size("DefaultCPUAllocator: .* you tried to allocate SIZE", message)) is not None:
        return Refusal(None, requested, main_memory())
    if pool := re.search(r"Allocation on device (\d+) would exceed allowed memory", message):
        return _of_the_drivers_pool(f"cuda:{pool[1]}", message)
    requested = _size("(?:Tried to allocate (?:more than )?|Requested size: )SIZE", message) or 0
    if "MPS backend out of memory" in message:
        return Refusal("mps:0", requested, _size("max allowed: SIZE", message))
    kind = re.search(r"\b(CUDA|HIP|XPU)(?:\]:| error:| driver error:)? out of memory", message)
    if kind is None:
        return None
    named = re.search(r"\b(?:GPU|[Dd]evice:?) (\d+)", message)
    number = named[1] if named else torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = f"{'xpu' if kind[1] == 'XPU' else 'cuda'}:{number}"
    total, free = _size("total capaci?ty of SIZE", message), _size("of which SIZE is free", message)
    if total is None or free is None:
        return Refusal(device, requested, total)
    held = (_size("SIZE is allocated by", message) or 0) + (_size("SIZE is reserved by", message) or 0)
    if (allowed := _size("SIZE allowed", message)) is not None and allowed - held < free:
        return Refusal(device, requested, allowed, max(allowed - held, 0))
    # In a container the driver lists this process under another id, and then nothing tells it from the others.
    own = _size("this process has SIZE", message)
    return Refusal(device, requested, total, free, None if own is None else max(total - free - own, 0))


def limit_error(requested: int, live: int, limit: int) -> torch.OutOfMemoryError:
    """Libraries that search for a batch size know the error by the words "CUDA out of memory."."""
    return torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {_as_size(requested)}. No GPU is involved: gradtape's memory limit is "
        f"{_as_size(limit)}, and tensors already hold {_as_size(live)}."
    )
