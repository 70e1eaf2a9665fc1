"""Records each framework that a process with `GRADTAPE_RECORD` set imports. `gradtape_record.pth` imports this."""

import contextlib
import functools
import os
from types import ModuleType

from gradtape import _keras
from gradtape._front_ends import FOLDERS, session_of, try_to
from gradtape._imports import ImportWatcher
from gradtape._native import new_job
from gradtape._options import JOB_VARIABLE, PARENT_VARIABLE, PATH_VARIABLE, Options

_for_good = contextlib.ExitStack()


def _start(options: Options, dormant: bool, job: str | None, framework: ModuleType) -> None:
    name = framework.__name__
    try_to(name, lambda: session_of(name, options, dormant=dormant, job=job).start_for_process())


def _watch() -> None:
    dormant = not os.environ.get(PATH_VARIABLE, "").strip()
    variable = PARENT_VARIABLE if dormant else PATH_VARIABLE
    if not os.environ.get(variable, "").strip():
        return
    options = Options.from_environment(os.environ[variable])
    os.environ[variable] = options.path
    job = None if JOB_VARIABLE in os.environ else os.environ.setdefault(JOB_VARIABLE, new_job())
    # The program may first set the variables that its framework reads.
    for framework in FOLDERS:
        ImportWatcher(framework, functools.partial(_start, options, dormant, job)).start()
    _keras.install(_for_good)


_watch()
