"""Selection of the annotation classes that are lesions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from bus_seg.core.case import LESION, NORMAL, MaskSource
from bus_seg.io.annotations.class_names import BACKGROUND_NAMES, is_lesion_name
from bus_seg.io.annotations.sources import (
    Annotation,
    BinaryMask,
    ClassFilter,
    ColourMap,
    LabelMap,
    MultiClassSource,
    Polygons,
    RunLengths,
)

RESERVED_NAMES = (None, NORMAL, *BACKGROUND_NAMES)  # neither lesions nor candidates for one


def list_class_names(annotations: Iterable[Annotation], include_legends: bool) -> list[str]:
    """Return the sorted lower-case class names in `annotations`, without `RESERVED_NAMES` and unnamed masks.

    Args:
        annotations: Annotations of any number of images.
        include_legends: Whether to include the names in the legends of label maps.
    """
    names = {
        name
        for annotation in annotations
        for source in annotation.sources
        if include_legends or not isinstance(source, LabelMap | ColourMap)
        for name in _list_source_names(source)
    }
    return sorted({name.lower() for name in names if name} - set(RESERVED_NAMES))


def describe_ambiguous_classes(names: Sequence[str]) -> str | None:
    """Return an error message if the class `names` are several and not all of them certainly denote lesions."""
    lesion_names, other_names = list(filter(is_lesion_name, names)), [n for n in names if not is_lesion_name(n)]
    if len(names) < 2 or not other_names:
        return None
    example = ",".join(lesion_names or names[:1])
    return (
        f"has shapes of the classes {list(names)}, and {other_names} may or may not be lesions. Name the classes that "
        f"are lesions, as in dataset.lesions='[{example}]' or --lesions; the others are then ignored."
    )


def select_classes(annotation: Annotation, is_lesion: ClassFilter) -> Annotation:
    """Return `annotation` without the classes whose lower-case name `is_lesion` rejects."""

    def is_selected(name: str | None) -> bool:
        return name is None or name.lower() in RESERVED_NAMES or is_lesion(name.lower())

    excluded: list[MaskSource] = []
    for source in annotation.sources:
        if not isinstance(source, MultiClassSource) and not all(map(is_selected, _list_source_names(source))):
            excluded.append(source)
            if isinstance(source, Polygons | RunLengths):  # and the copy that makes it occlude lower layers
                excluded.append(replace(source, name=BACKGROUND_NAMES[0]))
    sources = tuple(
        source.select_classes(is_selected) if isinstance(source, MultiClassSource) else source
        for source in annotation.sources
        if source not in excluded
    )
    return replace(annotation, sources=sources)


def _list_source_names(source: MaskSource) -> list[str | None]:
    if isinstance(source, MultiClassSource):
        return source.list_class_names()
    is_unnamed = isinstance(source, BinaryMask) and source.name == LESION
    return [] if is_unnamed else [getattr(source, "name", None)]
