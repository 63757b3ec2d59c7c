"""Subcommands for 3D ABUS volumes."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from bus_seg.cli.options import OutputDirectory, Trust
from bus_seg.cli.output import report_written_files

commands = Typer()


@commands.command("detect")
def detect_lesions(
    run: Annotated[Path, Argument(help="A run directory.")],
    volumes: Annotated[list[Path], Argument(help="NRRD, NIfTI, MHA or DICOM volumes, or directories of them.")],
    output_directory: OutputDirectory,
    spacing: Annotated[str | None, Option(help="mm per voxel along the file's axes, as 0.2x0.07x0.5.")] = None,
    axes: Annotated[
        str, Option(help="Order of the file's axes; -depth increases towards the skin.")
    ] = "lateral,depth,slice",
    trust: Trust = False,
) -> None:
    """Detect lesions in 3D volumes, and write detections.csv and overlays."""
    from bus_seg.abus.detect import detect_files, parse_spacing
    from bus_seg.abus.pipeline import VolumeDetector

    voxel_spacing = parse_spacing(spacing) if spacing else None
    detector = VolumeDetector.load(run, trust)
    file_count, failures = detect_files(detector, volumes, output_directory, voxel_spacing, axes)
    report_written_files(file_count, failures, output_directory)


@commands.command("froc")
def score_detections(
    truth: Annotated[Path, Argument(help="Ground truth: a manifest, or a table of boxes from TDSC-ABUS.")],
    detections: Annotated[Path, Argument(help="A table of boxes with probabilities.")],
    output_directory: OutputDirectory,
    rule: Annotated[Literal["iou", "centre", "tdsc"], Option(help="Criterion for a true positive.")] = "iou",
    volumes: Annotated[
        str | None, Option(help="Lesion-free volumes that TRUTH does not list: a file of ids, or ids with commas.")
    ] = None,
) -> None:
    """Score any tool's 3D boxes: sensitivity against false positives per volume."""
    from bus_seg.abus.score import froc
    from bus_seg.report.build import check_detection_report, write_report

    check_detection_report(output_directory)
    froc(truth, detections, output_directory, rule, volumes)
    write_report([output_directory], output_directory)
