"""`python -m kerasx` is the `kerasx` command."""

import sys

from kerasx.cli import main

if __name__ == "__main__":
    sys.exit(main())
