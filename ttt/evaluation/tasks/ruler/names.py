"""The arms, and which of them are compared. This module imports no torch."""

ARMS = {
    "base": "full attention, no fast weights",
    "window": "bounded attention, no write",
    "learned": "a trained checkpoint, write on",
    "learned-off": "a trained checkpoint, write off",
    "ridge": "bounded attention and the ridge rule",
    "recall": "the context as records, and out of the prompt",
    "recall-again": "`recall`, selecting again while it generates",
    "recall-off": "the prompt of `recall`, with no Δ",
    "bm25": "BM25's best sentences in the prompt",
}
RIDGE_ARMS = ("window", "ridge")  # they have the ridge rule's settings, whatever the checkpoint's are
# An arm, and one that it is measured against on the same samples. The first of each arm's is its write off.
PAIRS = (
    ("learned", "learned-off"),
    ("ridge", "window"),
    ("recall", "recall-off"),
    ("recall", "window"),
    ("recall", "bm25"),
    ("recall-again", "recall-off"),
    ("recall-again", "recall"),
)
