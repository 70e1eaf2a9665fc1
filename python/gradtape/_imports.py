"""Acting on a module when the program imports it. Importing it ourselves would cost time, or come too soon."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatcher:
    """Calls `then` once, as soon as the named module has been executed."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then
        self._looking = False

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path and module.__name__ == name:
                    self.stop()
                    self._then(module)

            loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


def when_imported(name: str, then: Callable[[ModuleType], None], undo: contextlib.ExitStack) -> None:
    """At once if it has been, and else unless `undo` is closed first."""
    if (module := sys.modules.get(name)) is not None:
        then(module)
    else:
        (watcher := ImportWatcher(name, then)).start()
        undo.callback(watcher.stop)
