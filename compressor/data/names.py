"""Conventional names of columns and arrays, in normalized form."""

import re
import unicodedata

LABEL_KEYS = ("y", "label", "labels", "target")
"""Names of the labels among arrays or dictionary keys."""
LABEL_NAMES = (*LABEL_KEYS, "class", "category", "sentiment", "gold label")
"""Names of the labels among table columns."""
TEXT_NAMES = ("text", "sentence", "question", "query", "review", "comment", "content", "document")
TEXT_PAIRS = (
    ("text", "text pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *(
        (stem + separator + first, stem + separator + second)
        for stem in ("text", "sentence", "question")
        for separator in ("", " ")
        for first, second in ("12", "ab")
    ),
)
ROW_ID_NAME = re.compile(r"(row )?(id|idx|index)|unnamed: \d+(\.\d+)?|index level \d+")
ROW_NUMBER_NAME = re.compile(r"idx|index|unnamed: [1-9]\d*")
"""The row id names that a feature may also have. Only their values distinguish the two."""
POSSIBLE_ROW_ID_NAME = re.compile(r".* (id|idx|index)|qid\d?")
"""Also matches features such as `body_mass_index`."""


def normalize_name(name: str) -> str:
    """Fold Unicode forms, case, underscores and whitespace, so that spellings compare equal."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
