"""Legends: files that name the pixel values or colours of label maps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bus_seg.core.case import LESION, NORMAL, PATHOLOGIES, MaskSource
from bus_seg.core.errors import InputError
from bus_seg.io.annotations.class_names import BACKGROUND_NAMES, IGNORED_NAMES
from bus_seg.io.annotations.sources import BinaryMask, ClassValues, ColourMap, LabelMap
from bus_seg.io.files import read_lines
from bus_seg.io.inventory import LABELME_LEGEND
from bus_seg.io.tables import TABLE_SUFFIXES, Row, read_table
from bus_seg.storage.files import read_json
from bus_seg.storage.names import normalize_name

COLUMN_ALIASES = {"value": ("pixel_value",), "name": ("class",)}
VOC_VOID_INDEX, VOC_VOID_COLOUR = 255, 0xE0E0C0


@dataclass(frozen=True)
class Legend:
    """The meaning of a mask's pixel values.

    Args:
        values: Class name of each value. If there are none, masks are binary.
        is_exported: Whether an annotation tool wrote the legend, as opposed to the user.
        background: Colour of the background (0xRRGGBB), if the values are colours.
    """

    values: ClassValues = ()
    is_exported: bool = False
    background: int | None = None

    @classmethod
    def from_user(cls, values: Mapping[int, str] | None) -> Legend:
        """Create a legend from the user's class name of each pixel value."""
        return cls(_sort_values((int(value), str(name)) for value, name in (values or {}).items()))

    @classmethod
    def from_export(cls, pairs: Iterable[tuple[int, str]], background: int | None = None) -> Legend:
        """Create a legend from a tool's `pairs` of value and class name."""
        names = ((value, name.strip().lower()) for value, name in pairs)
        # An area that is annotated as normal is no lesion.
        values = _sort_values(((v, BACKGROUND_NAMES[0] if n == NORMAL else n) for v, n in names), background or 0)
        return cls(values, True, background)

    def create_source(self, path: Path) -> MaskSource:
        """Return the source that reads the mask file at `path` with this legend."""
        if self.background is not None:
            return ColourMap(path, self.values, self.background)
        return LabelMap(path, self.values) if self.values else BinaryMask(path)


def get_default_classes(legends: Sequence[Legend], lesions: Sequence[str] | None) -> tuple[str, ...]:
    """Return the classes to train on by default.

    Each name in a legend is a class. If tools wrote the legends, a single name, the pathologies, or names that the
    user selected as `lesions` are merged into the class `lesion`, as in the public datasets.
    """
    names = dict.fromkeys(name for legend in legends for _, name in legend.values if name)
    classes = [name for name in names if name not in BACKGROUND_NAMES]
    if lesions:
        classes = [name for name in classes if name.lower() in {str(lesion).lower() for lesion in lesions}]
    is_single_class = bool(lesions) or len(classes) < 2 or set(classes) <= {LESION, *PATHOLOGIES}
    is_exported = all(legend.is_exported for legend in legends)
    return (LESION,) if not classes or (is_exported and is_single_class) else tuple(classes)


def read_legend(path: Path) -> Legend | None:
    """Return the legend in the file at `path`, or None if its name is not that of a legend."""
    name = normalize_name(path.name)
    if normalize_name(path.stem) in ("classes", "_classes") and path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_table(path, ["value", "name"], COLUMN_ALIASES)
        pairs = [(_parse_class_value(row), row.get_required("name")) for row in rows]
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{path}: names a value twice, in {sorted(pairs)}. Give each value one name.")
        return Legend.from_export(pairs) if name.startswith("_") else Legend.from_user(dict(pairs))  # "_": Roboflow
    try:
        if name == "labelmap.txt":  # CVAT's Pascal VOC export: name:r,g,b:parts:actions
            fields = [line.split(":") for line in read_lines(path) if not line.startswith("#")]
            colours = {int.from_bytes(bytes(map(int, colour.split(",")))): label for label, colour, *_ in fields}
            background = next((colour for colour, label in colours.items() if label.lower() in BACKGROUND_NAMES), 0)
            return Legend.from_export({VOC_VOID_COLOUR: "ignore", **colours}.items(), background)
        if name in ("class_names.txt", LABELME_LEGEND):  # LabelMe's converters: a name for each palette index
            return Legend.from_export({VOC_VOID_INDEX: "ignore", **dict(enumerate(read_lines(path)))}.items())
        if name == "dataset.json" and isinstance(content := read_json(path), dict) and "labels" in content:
            return _parse_nnunet_labels(content["labels"])
    except InputError:
        raise
    except ValueError, TypeError, AttributeError:
        raise InputError(
            f"{path}: does not assign one value or colour to each class. Correct it, or use a classes.csv."
        ) from None
    return None


def _parse_nnunet_labels(labels: Mapping[str, int]) -> Legend:
    is_version_1 = all(name.isdigit() for name in labels)
    pairs = [(int(name), str(value)) if is_version_1 else (int(value), name) for name, value in labels.items()]
    legend = Legend.from_export(pairs)
    return legend if len(legend.values) > 1 else Legend(is_exported=True)


def _sort_values(pairs: Iterable[tuple[int, str]], background: int = 0) -> ClassValues:
    return tuple(
        (value, None if normalize_name(name) in IGNORED_NAMES else name)
        for value, name in sorted(pairs)
        if value != background
    )


def _parse_class_value(row: Row) -> int:
    value = row.get_number("value")
    if value is None or not value.is_integer() or value < 0:
        raise InputError(f"{row.location}: `value` must be a non-negative integer, got {row['value']!r}.")
    return int(value)
