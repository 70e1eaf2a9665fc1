"""Starts recording when a process with `GRADTAPE_RECORD` set imports PyTorch. `gradtape_record.pth` imports this."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from gradtape._native import new_job
from gradtape._options import JOB_VARIABLE, PARENT_VARIABLE, PATH_VARIABLE, Options, check_torch, say


def _start(options: Options, *, dormant: bool, job: str | None) -> None:
    try:
        check_torch()
        from gradtape._torch._session import Session

        Session(options, dormant=dormant, job=job).start_for_process()
    except Exception as fault:
        say(f"recording could not start, and the program goes on without it: {fault}")


class _TorchWatcher:
    """Importing PyTorch here would be too soon: the program may first set the variables that PyTorch reads."""

    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start
        self._looking = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_record(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path and module.__name__ == name:
                    sys.meta_path.remove(self)
                    self._start()

            loader.exec_module = execute_and_record  # type: ignore[method-assign]
        return spec


def _watch() -> None:
    dormant = not os.environ.get(PATH_VARIABLE, "").strip()
    variable = PARENT_VARIABLE if dormant else PATH_VARIABLE
    if not os.environ.get(variable, "").strip():
        return
    options = Options.from_environment(os.environ[variable])
    os.environ[variable] = options.path
    job = None if JOB_VARIABLE in os.environ else os.environ.setdefault(JOB_VARIABLE, new_job())
    sys.meta_path.insert(0, _TorchWatcher(lambda: _start(options, dormant=dormant, job=job)))


_watch()
