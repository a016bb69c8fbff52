"""The words of a text, in the form in which they are compared and in the form in which they are stored."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

import snowballstemmer

# Scripts that are written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])+")
_ACCENT = re.compile("[\u0300-\u036f]")


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def terms(text: str) -> list[str]:
    """Each word without its case, its accents and its English ending."""
    plain = (_ACCENT.sub("", unicodedata.normalize("NFKD", word.casefold())) for word in words(text))
    return snowballstemmer.stemmer("english").stemWords(plain)


def hashes(terms: Iterable[str], salt: str) -> list[int]:
    digests = (hashlib.blake2b(f"{salt}\0{term}".encode(), digest_size=8).digest() for term in terms)
    return [int.from_bytes(digest, "little", signed=True) for digest in digests]
