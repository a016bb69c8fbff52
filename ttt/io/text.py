"""Read a user's text file, however it was saved."""

import codecs
import os
import re
import unicodedata
from pathlib import Path

from ttt.errors import InputError

MAX_FILE_BYTES = 64 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_MARKS = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b", b"\x89PNG")
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")  # all but white space and terminal escapes
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


def read_text(path: str | Path, limit: int | None = None) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with "\\n" line ends and no BOM."""
    name, limit = repr(str(path)), limit or MAX_FILE_BYTES
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > limit else file.read((size or limit) + 1)
    except FileNotFoundError:
        raise InputError(f"There is no file {name}. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a text file in it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check its path and permissions.") from None
    if max(size, len(data)) > limit:
        raise InputError(f"{name} is over the limit of {limit // 2**20} MiB. Split it into parts.")
    text = None if data.startswith(_BINARY_MARKS) else _decode(data)
    if text is not None:
        text = text.lstrip("\ufeff").removesuffix("\x1a")  # a doubled BOM; the end mark of DOS tools
    if text is None or "\0" in text or len(_CONTROL.findall(text)) > len(text) / 100:
        raise InputError(
            f"{name} is binary, or text in an encoding other than UTF-8, UTF-16 and Windows-1252. "
            "Save it as plain text in UTF-8."
        )
    if not text.strip():
        raise InputError(f"{name} is empty. Name a file that holds some text.")
    return normalised(text)


def normalised(text: str) -> str:
    """The text with "\\n" line ends, and accents composed (NFC), so that "ë" is one spelling however typed."""
    return unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text))


def _decode(data: bytes) -> str | None:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:
        # UTF-16 with no mark: ASCII characters put their zero bytes on one side of each pair.
        even, odd = data[0::2].count(0), data[1::2].count(0)
        if max(even, odd) < max(len(data) / 20, 3) or min(even, odd) > max(even, odd) / 10:
            return None
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        return None if encoding else _decode_legacy(data)


def _decode_legacy(data: bytes) -> str | None:
    """Windows-1252, unless the bytes look like damaged UTF-8 or another script's code page."""
    as_utf8 = data.decode("utf-8", errors="replace")
    broken = as_utf8.count("\ufffd")
    if len(_BEYOND_ASCII.findall(as_utf8)) > 2 * broken:
        # Mostly valid UTF-8. A file cut short inside its last character loses only that one.
        return as_utf8[:-1] if broken == 1 and as_utf8.endswith("\ufffd") else None
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return text if len(_BEYOND_ASCII.findall(text)) <= max(8, len(text) / 3) else None
