"""Subcommands that check, convert and simulate datasets."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from bus_seg.cli.options import (
    AcceptPredictions,
    DatasetDirectories,
    EmptyIsNormal,
    Lesions,
    Masks,
    OutputDirectory,
    collect_annotation_options,
)

commands = Typer()


@commands.command("audit")
def audit_datasets(
    datasets: DatasetDirectories,
    output_directory: OutputDirectory,
    accept_predictions: AcceptPredictions = False,
    empty_is_normal: EmptyIsNormal = False,
    lesions: Lesions = None,
    masks: Masks = None,
) -> None:
    """Check datasets for duplicates, leaks and invalid files."""
    from bus_seg.report.audit import write_audit

    options = collect_annotation_options(empty_is_normal, lesions, masks)
    write_audit(datasets, output_directory, accept_predictions, **options)


@commands.command("convert")
def convert_dataset(
    dataset: Annotated[Path, Argument(help="A dataset directory.")],
    target_format: Annotated[
        Literal["ultralytics", "nnunet", "coco", "labelme", "nifti", "nrrd", "dicom-seg"],
        Option("--to", "--format", help="Target tool or format."),
    ],
    output_directory: OutputDirectory,
    split: Annotated[Path | None, Option(help="A run's split.csv, instead of the default split.")] = None,
    seed: Annotated[int, Option(min=0, help="Seed of the default split.")] = 0,
    accept_predictions: AcceptPredictions = False,
    empty_is_normal: EmptyIsNormal = False,
    lesions: Lesions = None,
    masks: Masks = None,
) -> None:
    """Write a dataset for another trainer, with its split, or for an annotation tool."""
    from bus_seg.datasets.convert import convert

    options = collect_annotation_options(empty_is_normal, lesions, masks)
    convert(dataset, target_format, output_directory, split, seed, accept_predictions, **options)
    print(f"Wrote {output_directory}")


@commands.command("simulate")
def simulate_dataset(
    kind: Literal["2d", "lexicon", "abus"],
    output_directory: OutputDirectory,
    case_count: Annotated[int, Option("--cases", min=1, max=1_000_000, help="Number of cases.")] = 240,
    seed: Annotated[int, Option(min=0, help="Random seed.")] = 0,
    scanner: Annotated[Literal["a", "b"], Option(help="Scanner style, for 2d.")] = "a",
) -> None:
    """Write a simulated dataset, which dataset=folder or experiment=abus reads."""
    from bus_seg.simulate.phantom import write_lexicon, write_phantoms
    from bus_seg.storage.outputs import stage_new_directory

    with stage_new_directory(output_directory) as staging_directory:
        if kind == "abus":
            from bus_seg.simulate.abus.write import write_volumes

            write_volumes(staging_directory, case_count, seed)
        elif kind == "lexicon":
            write_lexicon(staging_directory, case_count, seed)
        else:
            write_phantoms(staging_directory, case_count, seed, scanner)
    print(f"Wrote {case_count} simulated cases to {output_directory}")
