"""Arguments and options that several subcommands have."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DatasetDirectories = Annotated[list[Path], Argument(help="Dataset directories, recognised by their layout.")]
OutputDirectory = Annotated[Path, Option("--out", help="Output directory.")]
DataDirectory = Annotated[
    Path | None, Option("--data-dir", help="Directory of the datasets, if they have moved since training.")
]
Trust = Annotated[bool, Option("--trust", help="Allow the run to name code outside the known model libraries.")]
AcceptPredictions = Annotated[bool, Option("--accept-predictions", help="Accept unedited predictions as ground truth.")]
EmptyIsNormal = Annotated[
    bool, Option("--empty-is-normal", help="Treat an image that an annotation export lists without a shape as normal.")
]
Lesions = Annotated[
    list[str] | None, Option("--lesions", help="Annotation classes that are lesions, with commas or repeated.")
]
Masks = Annotated[
    str | None, Option("--masks", help="Glob pattern of the ground-truth files or directory, as in '*_mask.png'.")
]


def collect_annotation_options(empty_is_normal: bool, lesions: list[str] | None, masks: str | None) -> dict[str, Any]:
    """Return the annotation options that are set, as keyword arguments of `load_dataset`."""
    names = [name.strip() for value in lesions or () for name in value.strip("[]").split(",") if name.strip()]
    options = {"empty_is_normal": empty_is_normal, "lesions": names, "masks": masks}
    return {key: value for key, value in options.items() if value}
