"""Starts recording when a process with `GRADTAPE_RECORD` set imports PyTorch. `gradtape_record.pth` imports this."""

import atexit
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from gradtape._options import PARENT_VARIABLE, PATH_VARIABLE, Options, check_torch, say


def _start(options: Options) -> None:
    try:
        check_torch()
        from multiprocessing import util

        from gradtape._session import Session

        session = Session(options)
        session.start()
    except Exception as fault:
        say(f"recording could not start, and the program goes on without it: {fault}")
    else:
        # The interpreter leaves an uncaught exception there, whoever has replaced sys.excepthook.
        atexit.register(lambda: session.finish(getattr(sys, "last_value", None)))
        # A forked worker leaves without running exit functions, but for those of multiprocessing.
        util.register_after_fork(session, lambda _: util.Finalize(None, session.finish, (None,), exitpriority=0))


class _TorchWatcher:
    """Importing PyTorch here would be too soon: the program may first set the variables that PyTorch reads."""

    def __init__(self, options: Options) -> None:
        self._options = options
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
                    _start(self._options)

            loader.exec_module = execute_and_record  # type: ignore[method-assign]
        return spec


if PARENT_VARIABLE in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
    os.environ.setdefault(PATH_VARIABLE, os.environ.pop(PARENT_VARIABLE))
if os.environ.get(PATH_VARIABLE, "").strip():
    _options = Options.from_environment()
    os.environ[PATH_VARIABLE] = _options.path
    sys.meta_path.insert(0, _TorchWatcher(_options))
