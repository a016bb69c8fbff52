"""The public-domain books on which the manual's figures for long texts were measured."""

import re
from http.client import HTTPException
from urllib.request import urlopen

from ttt.errors import InputError

GUTENBERG = "https://www.gutenberg.org"
BOOKS = {  # a file's name, and the book's number at Project Gutenberg
    "great-expectations": 1400,
    "katrine": 14263,
    "log-school-house": 14881,
    "news-from-nowhere": 3261,
    "voyage-of-the-beagle": 944,
}
_MAX_BYTES, _SECONDS = 2**23, 60
_BODY = re.compile(r"^\*\*\* ?START OF[^*]*\*\*\*(.*?)^\*\*\* ?END OF", re.DOTALL | re.MULTILINE)


def fetch_book(number: int, site: str = GUTENBERG) -> str:
    """A book's text, without Project Gutenberg's header and licence."""
    url, remedy = f"{site.rstrip('/')}/cache/epub/{number}/pg{number}.txt", "Try again, or name another --mirror."
    try:
        with urlopen(url, timeout=_SECONDS) as response:
            text = response.read(_MAX_BYTES).decode().replace("\r\n", "\n")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"Cannot fetch {url} ({error}). {remedy}") from None
    if not (body := _BODY.search(text)):
        raise InputError(f"{url} is not a whole book from Project Gutenberg. {remedy}") from None
    return body[1].strip() + "\n"
