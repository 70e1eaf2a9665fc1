"""Starts recording when a process with `GRADTAPE_RECORD` set imports PyTorch. `gradtape_record.pth` imports this."""

import os

from gradtape._imports import ImportWatcher
from gradtape._native import new_job
from gradtape._options import JOB_VARIABLE, PARENT_VARIABLE, PATH_VARIABLE, Options, check_torch, say


def _start(options: Options, *, dormant: bool, job: str | None) -> None:
    try:
        check_torch()
        from gradtape._torch._session import Session

        Session(options, dormant=dormant, job=job).start_for_process()
    except Exception as fault:
        say(f"recording could not start, and the program goes on without it: {fault}")


def _watch() -> None:
    dormant = not os.environ.get(PATH_VARIABLE, "").strip()
    variable = PARENT_VARIABLE if dormant else PATH_VARIABLE
    if not os.environ.get(variable, "").strip():
        return
    options = Options.from_environment(os.environ[variable])
    os.environ[variable] = options.path
    job = None if JOB_VARIABLE in os.environ else os.environ.setdefault(JOB_VARIABLE, new_job())
    # The program may first set the variables that PyTorch reads.
    ImportWatcher("torch", lambda _: _start(options, dormant=dormant, job=job)).start()


_watch()
