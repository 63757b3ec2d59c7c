"""What the names of files and directories say about their role: image, mask or prediction."""

import re
from collections.abc import Sequence
from pathlib import Path

from bus_seg.io.files import get_stem
from bus_seg.storage.names import normalize_name

MASK_WORDS = (
    r"masks?|seg|segmentations?|segmentationclass(?:png)?|gt|ground[ _-]?truths?|labels?|anno|annotations?|labelmaps?"
)
IMAGE_WORDS = r"images?|imgs?|originals?|scans?|jpegimages"
LESION_WORDS = r"tumou?rs?|lesions?|other"
PREDICTION_WORDS = (
    r"pred(?:s|ict[a-z]*|masks?)?|prob(?:s|abilit[a-z]+|maps?)?|logits?|infer(?:ence|red)?|pseudo(?:labels?)?"
)
MASK_AFFIX = re.compile(rf"(?:^|[ _.-])(?:{MASK_WORDS})(?:[ _-]?\d+)?$|^(?:{MASK_WORDS})[ _-]")
# Scans have such names too, so only the content can tell.
AMBIGUOUS_AFFIX = re.compile(
    rf"[ _.-](?:{LESION_WORDS}|{PREDICTION_WORDS})(?:[ _-]?\d+)?$|^(?:{PREDICTION_WORDS})[ _-]"
)
PREDICTION_AFFIX = re.compile(rf"[ _.-](?:{PREDICTION_WORDS})$|^(?:{PREDICTION_WORDS})[ _-]")
IMAGE_AFFIX = re.compile(rf"[ _.-](?:{IMAGE_WORDS})$|^(?:{IMAGE_WORDS})[ _-]|_0000$")
MASK_DIRECTORY = re.compile(rf"(?:(.*)[ _-])?(?:{MASK_WORDS})(tr|ts)?")
IMAGE_DIRECTORY = re.compile(rf"(?:(.*)[ _-])?(?:{IMAGE_WORDS})(tr|ts)?")
# These confirm that a file whose content is a mask is ground truth.
GROUND_TRUTH_WORD = re.compile(rf"{MASK_WORDS}|{LESION_WORDS}|gts|truths?|rois?|contours?|outlines?|manual|targets?")
PREDICTION_WORD = re.compile(rf"{PREDICTION_WORDS}|auto(?:matic|mated|seg)?")


def select_mask_names(root: Path, files: Sequence[Path]) -> set[Path]:
    """Return the `files` under `root` that lie in a directory such as `masks`, or have a name such as `x_mask_2`."""
    by_directory = {path for path in files if _is_in_mask_directory(root, path)}
    by_name = {path for path in files if _has_mask_affix(path)}
    # A parent directory may be called "segmentation" and contain both scans and masks.
    return by_name if len(by_directory) == len(files) else by_directory | by_name


def strip_mask_affix(name: str) -> str:
    """Return the normalised `name` without the prefix or suffix that marks it as a mask or a prediction."""
    name = normalize_name(name)
    stripped = MASK_AFFIX.sub("", name)
    return PREDICTION_AFFIX.sub("", stripped) if stripped != name else AMBIGUOUS_AFFIX.sub("", name)


def get_directory_key(root: Path, path: Path) -> list[str]:
    """Return the directory names between `root` and a file, without the words that tell images from masks."""
    names = _list_directories(root, path)
    matches = (MASK_DIRECTORY.fullmatch(name) or IMAGE_DIRECTORY.fullmatch(name) for name in names)
    keys = ("".join(match.groups("")) if match else name for name, match in zip(names, matches, strict=True))
    return list(filter(None, keys))


def has_mask_name(root: Path, path: Path, image: Path) -> bool:
    """Return whether the `path` of a file under `root` names it as the ground truth of an `image`."""
    has_word = any(map(GROUND_TRUTH_WORD.fullmatch, _find_distinct_words(root, path, image)))
    return has_word or _has_mask_affix(path) or _is_in_mask_directory(root, path)


def has_ground_truth_suffix(path: Path, image: Path) -> bool:
    """Return whether every word that a file's name adds to that of its `image` denotes ground truth."""
    return all(map(GROUND_TRUTH_WORD.fullmatch, _split_words(get_stem(path)) - _split_words(get_stem(image))))


def has_prediction_name(root: Path, path: Path, image: Path | None) -> bool:
    """Return whether the `path` of a file under `root` has a word such as `pred` that the path of its `image` lacks."""
    return any(map(PREDICTION_WORD.fullmatch, _find_distinct_words(root, path, image)))


def get_mask_variant(path: Path, image_stem: str) -> tuple[Path, frozenset[str], str]:
    """Return a key that `x_mask.png` and `x_mask_2.png` have in common, but not `x_seg.png` or `other/x_mask.png`."""
    words = _split_words(get_stem(path)) - _split_words(image_stem) - {"mask"}
    return path.parent, frozenset(re.sub(rf"^(?:{LESION_WORDS})$", "lesion", w) for w in words), path.suffix.lower()


def _has_mask_affix(path: Path) -> bool:
    return bool(MASK_AFFIX.search(normalize_name(get_stem(path)))) or ".seg." in path.name.lower()


def _is_in_mask_directory(root: Path, path: Path) -> bool:
    names = [n for n in _list_directories(root, path) if MASK_DIRECTORY.fullmatch(n) or IMAGE_DIRECTORY.fullmatch(n)]
    # The innermost one decides. A name such as "Dataset_with_GT" is that of a whole dataset.
    return bool(names and MASK_DIRECTORY.fullmatch(names[-1])) and not re.search(r"(with|and)[ _-]", names[-1])


def _list_directories(root: Path, path: Path) -> list[str]:
    return [normalize_name(name) for name in path.parts[len(root.parts) : -1]]


def _find_distinct_words(root: Path, path: Path, image: Path | None) -> set[str]:
    """Return the words in the path of a file under `root` that are not in the path of its `image`."""
    words, image_words = (
        _split_words(" ".join([*file.parts[len(root.parts) : -1], get_stem(file)])) if file else set()
        for file in (path, image)
    )
    return words - image_words


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text))))
