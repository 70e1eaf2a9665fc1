"""Has `warm_server.py` run a command line, and ends as that did: warm_client.py PYTHON FOLDER ARGUMENTS..."""

import json
import os
import resource
import signal
import socket
import sys

READ_ON_IMPORT = ("PYTHON", "LD_", "OMP_", "MKL_", "ATEN_", "TORCH_", "PYTORCH_", "CUDA_")

python, folder, *arguments = sys.argv[1:]
with open(f"{folder}/variables.json") as file:
    changed = json.load(file).items() ^ dict(os.environ).items()
if any(name.startswith(READ_ON_IMPORT) for name, _ in changed):
    os.execv(python, [python, *arguments])

with socket.socket(socket.AF_UNIX) as server:
    server.connect(f"{folder}/socket")
    socket.send_fds(server, [b"\n"], [0, 1, 2])
    server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    code = int(server.makefile().readline())
if code < 0:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
os._exit(code)
