"""What a maintainer would ask about the machine, and the settings that change results."""

import contextlib
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from gradtape import _machine, _native

_VARIABLES = """
    ATEN_CPU_CAPABILITY CUBLAS_WORKSPACE_CONFIG CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING CUDA_VISIBLE_DEVICES
    DNNL_MAX_CPU_ISA HIP_VISIBLE_DEVICES LOCAL_RANK MKL_CBWR MKL_NUM_THREADS NVIDIA_TF32_OVERRIDE OMP_NUM_THREADS
    ONEDNN_MAX_CPU_ISA PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_ENABLE_MPS_FALLBACK RANK
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE WORLD_SIZE
""".split()  # noqa: SIM905
# Below torch.backends. The older allow_tf32 flags can raise once fp32_precision has been set.
_BACKEND_FLAGS = """
    mkldnn.enabled mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision
    cuda.matmul.fp32_precision cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation
    cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.conv.fp32_precision cudnn.rnn.fp32_precision
""".split()  # noqa: SIM905
_DEFAULT_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_SMALLEST_DOUBLE = 5e-324


def _deterministic() -> str:
    if not torch.are_deterministic_algorithms_enabled():
        return "False"
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else "True"


def _backend_flag(path: str) -> tuple[Callable[[], Any], Callable[[str], Any]]:
    *owners, flag = path.split(".")

    def owner() -> Any:
        return reduce(getattr, owners, torch.backends)

    def restore(text: str) -> None:
        setattr(owner(), flag, {"True": True, "False": False}.get(text, text))

    return lambda: getattr(owner(), flag), restore


# Each setting's reader, and what restores it from text.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[str], Any]]] = {
    "threads": (torch.get_num_threads, lambda text: torch.set_num_threads(min(int(text), 1024))),
    "default_dtype": (torch.get_default_dtype, lambda text: torch.set_default_dtype(_DEFAULT_DTYPES[text])),
    "deterministic": (
        _deterministic,
        lambda text: torch._C._set_deterministic_algorithms(text != "False", warn_only=text == "warn"),
    ),
    "flush_denormal": (lambda: _SMALLEST_DOUBLE * 2 == 0, lambda text: torch.set_flush_denormal(text == "True")),
    **{path: _backend_flag(path) for path in _BACKEND_FLAGS},
}


def settings() -> dict[str, str]:
    found = {}
    for name, (read, _) in _SETTINGS.items():
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = str(read())
    return found


def restore_settings(recorded: dict[str, str]) -> list[str]:
    """Returns the names of those that could not be restored."""
    for name, (read, restore) in _SETTINGS.items():
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            if recorded[name] != str(read()):
                restore(recorded[name])
    return [name for name, value in settings().items() if recorded.get(name, value) != value]


def build() -> dict[str, str]:
    """What must be the same for a replay to give the same bits."""
    facts = {
        "torch": str(torch.__version__),
        "torch.commit": torch.version.git_version,
        "cpu": _machine.processor(),
        "cpu.capability": torch.backends.cpu.get_cpu_capability(),
    }
    # Asking sooner would start CUDA, which takes memory and breaks a later fork.
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):
            facts["cudnn"] = str(torch.backends.cudnn.version())
            for index in range(torch.cuda.device_count()):
                gpu = torch.cuda.get_device_properties(index)
                facts[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, sm_{gpu.major}{gpu.minor}"
    return facts


def gpu_health() -> dict[str, str]:
    """The first call, once CUDA has started, begins the watch for the GPUs' errors."""
    facts: dict[str, str] = {}
    with contextlib.suppress(AttributeError, RuntimeError):
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
            facts |= {f"cuda:{index}.{name}": value for name, value in [("uuid", uuid), *_native.gpu_health(uuid)]}
    return facts


def _capacities(limit: int | None) -> dict[str, str]:
    sizes = {"cpu": _machine.main_memory()} if limit is None else {"cpu": limit, "meta": limit}
    with contextlib.suppress(RuntimeError):
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            sizes[f"cuda:{index}"] = limit or torch.cuda.get_device_properties(index).total_memory
    return {f"memory.{device}": str(size) for device, size in sizes.items() if size is not None}


def describe(memory_limit: int | None) -> dict[str, str]:
    facts = _machine.describe(_VARIABLES) | build() | gpu_health() | _capacities(memory_limit)
    for toolkit in ("cuda", "hip"):
        if version := getattr(torch.version, toolkit, None):
            facts[f"torch.{toolkit}"] = version
    return facts | {f"setting.{name}": value for name, value in settings().items()}
