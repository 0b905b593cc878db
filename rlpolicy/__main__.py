"""`python -m rlpolicy` is the `rlpolicy` command."""

import sys

from rlpolicy.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
