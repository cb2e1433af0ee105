"""Compiles the Torchcomms backend ahead of its first use, as the build of an image should.

As a module it registers the backend: `torchcomms.new_comm("shoal", ...)` imports it through an entry point.
"""

import argparse
import sys

import torchcomms

from shoal import Error, _torchcomms

__all__: list[str] = []

_torchcomms.register(torchcomms, "shoal")

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m shoal.torchcomms", description=__doc__.splitlines()[0]).parse_args()
    try:
        print(_torchcomms.extension(torchcomms).build_ahead())
    except Error as error:
        sys.exit(str(error))
