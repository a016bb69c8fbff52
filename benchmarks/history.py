"""Processor time of a snapshot, a revert and forgetting a record, at 10,000 writes against 1,000.

python benchmarks/history.py --model M [--repeats 15]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import ttt
from ttt.bench.journal import SIZES, history_operations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a tiny one will do")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    model, tokenizer = ttt.patch(ttt.load(args.model), ttt.TTTConfig(rule="ridge")), ttt.load_tokenizer(args.model)
    for fresh in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            for name, calls in history_operations(Path(folder), model, tokenizer, fresh=fresh).items():
                seconds: dict[int, list[float]] = {size: [] for size in SIZES}
                for size in SIZES * args.repeats:
                    began = time.process_time()
                    calls[size]()
                    seconds[size].append(time.process_time() - began)
                small, large = (1000 * median(seconds[size]) for size in SIZES)
                first = [1000 * seconds[size][0] for size in SIZES]
                row = {"name": name, "fresh": fresh, "ms": [small, large], "ratio": large / small, "first ms": first}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
