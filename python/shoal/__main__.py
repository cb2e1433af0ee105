"""Starts the command line that the package carries."""

import os
import signal
import sys

from shoal import library_dir


def main() -> None:
    # Python ignores these, and the program and its ranks would inherit that.
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(library_dir().parent / "bin/shoal", ["shoal", *sys.argv[1:]])


if __name__ == "__main__":
    main()
