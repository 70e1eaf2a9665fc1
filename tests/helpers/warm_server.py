"""Imports PyTorch once, and forks for each client: warm_server.py SOCKET.

It knows nothing of gradtape but its start-up file, so it serves any build. A child runs its program from this file's
top level, so that the interpreter handles its exceptions and runs its exit functions.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import select
import signal
import site
import socket
import sys
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn


class Reimport:
    """Gives the PyTorch that is already loaded to one more `import torch`, which the start-up hook waits for."""

    def __init__(self) -> None:
        self._torch = sys.modules.pop("torch")
        self._spec = self._torch.__spec__

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "torch" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._torch

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec
        sys.meta_path.remove(self)


class Ending:
    """The last exit function. It skips the half second in which Python and PyTorch would take themselves apart."""

    def __init__(self) -> None:
        self.has_returned, self._exit = False, os._exit
        atexit.register(self.leave)

    def leave(self) -> None:
        has_raised = isinstance(getattr(sys, "last_value", None), Exception)
        if self.has_returned or has_raised:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            self._exit(int(has_raised))
        # Only the interpreter knows the status of any other exit. Extensions would take frozen objects for leaks.
        gc.unfreeze()


def start_up() -> None:
    sys.meta_path.insert(0, Reimport())
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    folder = next(folder for folder in folders if Path(folder, "gradtape_record.pth").exists())
    site.addpackage(folder, "gradtape_record.pth", None)
    importlib.import_module("torch")


def become(client: socket.socket) -> tuple[CodeType, dict[str, Any]]:
    """Takes on the client's streams, folder, variables and arguments. Gives its program and that one's globals."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    with client, client.makefile() as lines:
        arguments, folder, variables = json.loads(lines.readline())
        supervise_fork(client, streams)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    main = ModuleType("__main__")
    if arguments[0] == "-c":
        source, file, sys.path[0] = arguments.pop(1), "<string>", ""
    else:
        main.__file__ = file = os.path.abspath(arguments[0])
        source, sys.path[0] = Path(file).read_bytes(), os.path.dirname(file)
    sys.argv = arguments
    sys.modules["warm_server"], sys.modules["__main__"] = sys.modules["__main__"], main
    return compile(source, file, "exec"), vars(main)


def supervise_fork(client: socket.socket, streams: list[int]) -> None:
    """Returns only in the child. The parent stays to tell the client how that ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        return
    for stream in streams:
        os.close(stream)

    def end_with_client() -> NoReturn:
        with contextlib.suppress(OSError):
            client.recv(1)
            os.kill(child, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=end_with_client).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % code)
    os._exit(0)


def serve(address: str) -> socket.socket:
    """Returns only in a fork, with its client."""
    # Every optimizer imports this.
    importlib.import_module("torch._dynamo")
    # Otherwise each child's collections would touch and so copy every page.
    gc.collect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            client, _ = listener.accept()
            if not os.fork():
                return client
            client.close()
    os._exit(0)


if __name__ == "__main__":
    program, ending = become(serve(sys.argv[1])), Ending()
    start_up()
    exec(*program)
    ending.has_returned = True
