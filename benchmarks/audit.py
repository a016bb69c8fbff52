"""The same as `ttt measure audit`."""

import sys

from ttt.cli.main import main

if __name__ == "__main__":
    main(["measure", "audit", *sys.argv[1:]])
