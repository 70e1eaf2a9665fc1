"""What a child process is for."""

import multiprocessing
from multiprocessing.process import BaseProcess

_LOADERS = ("torch.utils.data.", "torchdata.")


def worker() -> tuple[int, int] | None:
    """This process's number among those that its parent started, and the parent's id."""
    identity, parent = multiprocessing.current_process()._identity, multiprocessing.parent_process()
    return (identity[-1] - 1, (parent and parent.pid) or 0) if identity else None


def loads_data(process: BaseProcess) -> bool:
    return str(getattr(getattr(process, "_target", None), "__module__", "")).startswith(_LOADERS)
