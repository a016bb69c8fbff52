"""The same as `ttt measure long-stream`."""

import sys

from ttt.cli.main import main

if __name__ == "__main__":
    main(["measure", "long-stream", *sys.argv[1:]])
