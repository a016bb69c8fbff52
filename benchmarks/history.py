"""The same as `ttt measure history`."""

import sys

from ttt.cli.main import main

if __name__ == "__main__":
    main(["measure", "history", *sys.argv[1:]])
