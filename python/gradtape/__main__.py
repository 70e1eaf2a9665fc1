"""The `gradtape` command. It starts the same program that `cargo install` builds, which lies beside this file."""

import os
import signal
import subprocess
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "gradtape.exe" if sys.platform == "win32" else "gradtape")
    command, variables = [program, *sys.argv[1:]], os.environ | {"GRADTAPE_OWN_PYTHON": sys.executable}
    if sys.platform == "win32":
        # Windows cannot replace a process. Ctrl-C reaches the program too, and is its to act on.
        signal.signal(signal.SIGINT, lambda *_: None)
        # The status of a crash has its top bit set, and `_exit` takes a signed number.
        os._exit((subprocess.call(command, env=variables) + 2**31) % 2**32 - 2**31)
    os.execve(program, command, variables)


if __name__ == "__main__":
    main()
