"""Reading some of a safetensors file's tensors, checked, without reading the rest.

The journal has one digest for the whole file. A large file is also cut into equal blocks, whose digests are kept in
the write's JSON file, so a reader checks only the blocks that it touches.
"""

import json
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from ttt.storage import files
from ttt.storage.errors import DamagedError
from ttt.storage.values import Json

_SMALLEST_BLOCK = 64 * 2**10
_MOST_BLOCKS = 256  # keeps the JSON file small, since every listing of the log reads it
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header

Read = Callable[[int, int], bytes]  # a file's bytes from one offset up to another


def blocks_of(data: bytes) -> Json | None:
    """The digests of a file's blocks, or None if it is small enough to be read whole."""
    size = max(_SMALLEST_BLOCK, -(-len(data) // _MOST_BLOCKS))
    digests = [files.digest(data[start : start + size]) for start in range(0, len(data), size)]
    return {"bytes": len(data), "block_bytes": size, "digests": digests} if len(digests) > 1 else None


def checked_reader(path: Path, blocks: Json, remedy: str) -> Read:
    size, loaded = blocks["block_bytes"], dict[int, bytes]()
    if not path.is_file():
        raise DamagedError(path, "the file is missing", remedy)

    def block(index: int) -> bytes:
        if index not in loaded:
            with path.open("rb") as file:
                file.seek(index * size)
                loaded[index] = file.read(size)
            if path.stat().st_size != blocks["bytes"] or files.digest(loaded[index]) != blocks["digests"][index]:
                raise DamagedError(path, "the file does not match its digest", remedy)
        return loaded[index]

    def read(start: int, stop: int) -> bytes:
        touched = range(start // size, -(-stop // size))
        return b"".join(block(i)[max(start - i * size, 0) : stop - i * size] for i in touched)

    return read


def matching(read: Read, patterns: Collection[str]) -> Json:
    """The type, shape and place in the file of each tensor whose name matches a pattern."""
    base = _LENGTH_BYTES + int.from_bytes(read(0, _LENGTH_BYTES), "little")
    return {
        name: tensor | {"data_offsets": [base + offset for offset in tensor["data_offsets"]]}
        for name, tensor in json.loads(read(_LENGTH_BYTES, base)).items()
        if name != "__metadata__" and any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def extract(read: Read, patterns: Collection[str], rows: slice | None = None) -> bytes:
    """A safetensors file of the tensors whose names match a pattern, each cut to `rows` of its first dimension."""
    if rows is not None and rows.step not in (None, 1):
        raise ValueError(f"The rows to read must be consecutive; got {rows}.")
    header, pieces, length = {}, [], 0
    for name, tensor in matching(read, patterns).items():
        shape, (start, stop) = tensor["shape"], tensor["data_offsets"]
        if rows is not None:
            chosen, row_bytes = range(shape[0])[rows], (stop - start) // max(shape[0], 1)
            shape, start = [len(chosen), *shape[1:]], start + chosen.start * row_bytes
            stop = start + len(chosen) * row_bytes
        pieces.append(read(start, stop))
        header[name] = tensor | {"shape": shape, "data_offsets": [length, length + stop - start]}
        length += stop - start
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors stay aligned
    return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *pieces])
