"""`python -m rankcall`."""

import sys

from rankcall.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
