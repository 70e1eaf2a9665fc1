"""What a maintainer would ask about the machine, whatever the framework."""

import contextlib
import ctypes
import os
import platform
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

_PACKAGES = """
    accelerate apex bitsandbytes deepspeed diffusers equinox flash_attn flax keras lightning numpy optax peft
    pytorch_lightning tf_keras timm torch_geometric torchaudio torchvision transformers triton trl xformers
""".split()  # noqa: SIM905


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def main_memory() -> int | None:
    """The machine's, or a container's share of it."""
    sizes = []
    with contextlib.suppress(OSError, ValueError):
        if sys.platform != "win32":
            sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        elif ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kib := ctypes.c_uint64())):
            sizes.append(kib.value << 10)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes, default=None)


def describe(variables: Iterable[str]) -> dict[str, str]:
    """Only the named variables are recorded, since others hold secrets."""
    facts = {
        "command": shlex.join(sys.argv),
        "os": platform.platform(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "cpu": processor(),
        "cpu.count": str(os.cpu_count()),
    }
    with contextlib.suppress(OSError):
        facts["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    for package in _PACKAGES:
        if version := getattr(sys.modules.get(package), "__dict__", {}).get("__version__"):
            facts[f"package.{package}"] = str(version)
    return facts | {f"env.{name}": os.environ[name] for name in variables if name in os.environ}
