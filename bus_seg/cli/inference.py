"""Subcommands that apply, export and score 2D models."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from bus_seg.cli.options import (
    AcceptPredictions,
    DataDirectory,
    DatasetDirectories,
    EmptyIsNormal,
    Lesions,
    Masks,
    OutputDirectory,
    Trust,
    collect_annotation_options,
)
from bus_seg.cli.output import print_scores, report_written_files

# A str, since Path would turn the directory ./pretrained into the name of the bundled model.
Model = Annotated[str, Argument(metavar="RUN", help="A run, an export, or a directory of seeds or folds.")]
ScoreThreshold = Annotated[
    float | None, Option("--confidence", help="Score threshold for lesions, instead of the run's.")
]
KeepColumns = Annotated[
    list[str] | None, Option("--keep-column", help="An additional manifest column to copy into cases.csv.")
]

commands = Typer()


@commands.command("predict")
def predict_masks(
    run: Model,
    inputs: Annotated[list[Path], Argument(help="Images, DICOM files, clips, or directories of them.")],
    output_directory: OutputDirectory,
    spacing: Annotated[str | None, Option(help="mm per pixel: 0.08, or horizontal by vertical, 0.08x0.07.")] = None,
    score_threshold: ScoreThreshold = None,
    mask_format: Annotated[
        Literal["png", "coco", "labelme", "nifti", "nrrd", "dicom-seg"], Option("--format", help="Mask format.")
    ] = "png",
    trust: Trust = False,
) -> None:
    """Write masks, overlays, images.csv and lesions.csv."""
    from bus_seg.inference.measure import parse_spacing
    from bus_seg.inference.predict import predict_with_run

    pixel_spacing = parse_spacing(spacing) if spacing else None
    file_count, failures = predict_with_run(
        run, inputs, output_directory, pixel_spacing, mask_format, trust=trust, confidence=score_threshold
    )
    report_written_files(file_count, failures, output_directory)


@commands.command("evaluate")
def evaluate_model(
    run: Model,
    datasets: DatasetDirectories,
    output_directory: Annotated[
        Path | None, Option("--out", help="Output directory. By default, under evaluations/ in the run.")
    ] = None,
    score_threshold: ScoreThreshold = None,
    same_patients: Annotated[
        bool | None,
        Option(
            "--same-patients/--different-patients",
            help="Whether a patient id that also occurs in the model's training data is the same person.",
        ),
    ] = None,
    keep_columns: KeepColumns = None,
    accept_predictions: AcceptPredictions = False,
    empty_is_normal: EmptyIsNormal = False,
    lesions: Lesions = None,
    masks: Masks = None,
    trust: Trust = False,
) -> None:
    """Score a model on datasets, excluding cases that overlap its training data."""
    from bus_seg.inference.evaluate import evaluate

    options = collect_annotation_options(empty_is_normal, lesions, masks)
    summary = evaluate(
        run,
        datasets,
        output_directory,
        trust,
        score_threshold,
        same_patients,
        keep_columns or (),
        accept_predictions,
        **options,
    )
    print_scores(summary)


@commands.command("score")
def score_masks(
    truth: Annotated[Path, Argument(help="Ground truth: a dataset, or a directory of annotations alone.")],
    predictions: Annotated[Path, Argument(help="A directory of masks, annotations or probability maps.")],
    output_directory: OutputDirectory,
    split: Annotated[Path | None, Option(help="Score only the test cases of this split.csv.")] = None,
    model: Annotated[str | None, Option(help="Model name in reports.")] = None,
    trained_on: Annotated[str | None, Option(help="Training dataset name in reports.")] = None,
    seed: Annotated[int, Option(help="Seed in reports.")] = 0,
    keep_columns: KeepColumns = None,
    accept_predictions: AcceptPredictions = False,
    empty_is_normal: EmptyIsNormal = False,
    lesions: Lesions = None,
    masks: Masks = None,
) -> None:
    """Score any tool's masks."""
    from bus_seg.inference.score import score

    options = collect_annotation_options(empty_is_normal, lesions, masks)
    summary = score(
        truth,
        predictions,
        output_directory,
        split,
        model,
        trained_on,
        seed,
        keep_columns or (),
        accept_predictions,
        **options,
    )
    print_scores(summary)


@commands.command("export")
def export_model(
    run: Annotated[str, Argument(help="A run, or a directory of seeds or folds.")],
    output_directory: OutputDirectory,
    data_directory: DataDirectory = None,
    int8: Annotated[bool, Option("--int8", help="Use INT8 if it is faster and costs under 0.005 Dice.")] = False,
    bfloat16: Annotated[
        bool, Option("--bfloat16/--float32", help="Use bfloat16 under the same conditions, if the CPU supports it.")
    ] = True,
    trust: Trust = False,
) -> None:
    """Write a run as ONNX, which predict and evaluate run faster and without torch."""
    from bus_seg.inference.export import export

    result = export(run, output_directory, data_directory, int8, bfloat16, trust)
    latencies = ", ".join(f"{name} {latency_ms:g} ms" for name, latency_ms in result["runtimes"].items())
    print(f"Wrote {output_directory} in {result['precision']}. It passed its check. Network latency: {latencies}")
