"""Compiles the backend ahead of its first use, as the build of an image should."""

import argparse
import sys

from shoal import Error, _allocator
from shoal.torch import _EXTENSION


def main() -> None:
    argparse.ArgumentParser(prog="python -m shoal.torch", description=__doc__).parse_args()
    try:
        print(_EXTENSION.build_ahead())
    except Error as error:
        sys.exit(str(error))
    if tracker := _allocator.extension():
        try:
            print(tracker.build_ahead())
        except Error as error:
            print(f"{error}\nshoal: only SHOAL_REGISTER_TENSORS needs that module", file=sys.stderr)


if __name__ == "__main__":
    main()
