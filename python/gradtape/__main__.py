"""The `gradtape` command. It is the same Rust code that `cargo install` builds."""

import signal
import sys

from gradtape import _native


def main() -> None:
    # Python's own handler would wait for native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["gradtape", *sys.argv[1:]], sys.executable))


if __name__ == "__main__":
    main()
