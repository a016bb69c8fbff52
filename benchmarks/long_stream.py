"""Gain, peak memory and time per token of one long stream, against its own first 8,192 tokens.

python benchmarks/long_stream.py BOOK [--model M] [--tokens 131072] [--thorough]
"""

import argparse
import json
import resource
import time

import torch

import ttt
from ttt.cli.models import Precision, load_patched, placement, settings_for
from ttt.cli.run import DEFAULT_MODEL
from ttt.io.text import read_text

BLOCK, WINDOW = 8192, 256


def peak_memory(device: str) -> int:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--thorough", action="store_true", default=None)
    args = parser.parse_args()
    ids = ttt.encode(ttt.load_tokenizer(args.model), read_text(args.file), args.tokens + 1)
    if len(ids) <= args.tokens or args.tokens % BLOCK or args.tokens < 2 * BLOCK:
        parser.error(f"--tokens must be a multiple of {BLOCK}, from {2 * BLOCK} to the text's length.")
    place, config = placement("auto", Precision.auto, "auto"), settings_for(args.model, thorough=args.thorough)
    model = load_patched(args.model, config, place)

    clock = time.process_time if place["device_map"] == "cpu" else time.perf_counter
    stream, seconds, peaks = ttt.Stream(model, WINDOW), [], []
    stream.read(ids[:1])
    for block in ids[1:].split(BLOCK):
        began = clock()
        on = stream.read(block).mean().item()
        seconds.append(clock() - began)
        peaks.append(peak_memory(place["device_map"]))

    # With the write off, each layer reaches one window further back, so earlier text has no effect.
    chunk = config.chunk_size
    reach = (model.config.num_hidden_layers + 1) * -(-WINDOW // chunk) * chunk
    start = max((args.tokens - BLOCK - reach) // chunk * chunk, chunk)
    off = ttt.Stream(model, WINDOW, write=False).read(torch.cat([ids[:chunk], ids[start:]]))[-BLOCK:]
    result = {
        "tokens": args.tokens,
        "last_block_loss": {"write_off": off.mean().item(), "write_on": on},
        "peak_memory_ratio": [round(peak / peaks[0], 3) for peak in peaks],
        "time_ratio": [round(block / seconds[0], 2) for block in seconds],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
