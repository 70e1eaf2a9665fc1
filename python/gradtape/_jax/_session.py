"""The recording of a JAX program."""

import contextlib

import jax
from jax._src import distributed, xla_bridge

from gradtape._arrays import _session
from gradtape._jax import _places
from gradtape._jax._calls import Calls
from gradtape._jax._memory import device_name


def _devices() -> list[jax.Device]:
    """Asking sooner would start JAX, which the program may yet want to configure."""
    return jax.local_devices() if xla_bridge.backends_are_initialized() else []


class Session(_session.Session):
    framework, assignment = "jax", "jax.next_state"

    def _install(self, undo: contextlib.ExitStack) -> None:
        Calls(self).install(undo)
        _places.install(undo)
        if self.options.eager:
            undo.enter_context(jax.disable_jit())

    def _environment(self) -> dict[str, str]:
        facts = super()._environment() | {"jax": jax.__version__}
        for device in _devices():
            if name := device_name(device):
                facts |= {
                    name: device.device_kind,
                    f"memory.{name}": str((device.memory_stats() or {}).get("bytes_limit", 0)),
                }
        return facts

    def place_in_world(self) -> tuple[int, int] | None:
        state = distributed.global_state
        return (state.process_id, state.num_processes) if state.num_processes > 1 else None

    def fullest_device(self) -> tuple[str | None, int | None]:
        figures = {device_name(device): device.memory_stats() or {} for device in _devices()}
        name = max(figures, key=lambda name: figures[name].get("bytes_in_use", 0), default=None)
        return name, figures.get(name, {}).get("bytes_limit")
