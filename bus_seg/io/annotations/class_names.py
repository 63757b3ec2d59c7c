"""Interpretation of the class names that annotation tools store."""

import re
from typing import Any

from bus_seg.core.case import LESION

IGNORED_NAMES = ("ignore", "__ignore__")
BACKGROUND_NAMES = ("background", "_background_")
LESION_TERM = re.compile(
    r"(lesion|mass|masse|tumou?r|nodule|cyst|cancer|carcinoma|fibroadenoma|benign[eo]?|malign(ant|e|o)?|(bi)?rads)s?"
)
LESION_QUALIFIER = re.compile(r"breast|solid|simple|complex|complicated|suspicious|invasive|ductal|lobular|bi|[abc]")


def normalize_class_name(value: Any) -> str | None:
    """Return a class name in lower case, `lesion` if it is empty, or None if its pixels are to be ignored."""
    name = str(value).strip().lower() or LESION
    return None if name in IGNORED_NAMES else name


def is_lesion_name(name: str | None) -> bool:
    """Return whether a lower-case class name certainly denotes a lesion, as `benign mass` and `bi-rads 4a` do."""
    terms = [word for word in re.findall(r"[^\W\d_]+", name or "") if not LESION_QUALIFIER.fullmatch(word)]
    return bool(terms) and all(map(LESION_TERM.fullmatch, terms))
