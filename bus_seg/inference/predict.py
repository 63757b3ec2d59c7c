"""`bus-seg predict`: from image files to masks, overlays, and tables of images and lesions."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bus_seg.core.case import Spacing
from bus_seg.core.errors import InputError
from bus_seg.core.prediction import Prediction, PredictionRequest
from bus_seg.datasets.case_table import CASE_TABLE, build_case_row
from bus_seg.inference.inputs import MASKS, Inputs
from bus_seg.inference.measure import measure
from bus_seg.inference.prediction_writer import (
    IMAGES_TABLE,
    LESIONS_TABLE,
    OVERLAY_FILE,
    FrameOutput,
    PredictionWriter,
    format_stem,
)
from bus_seg.inference.predictor import Predictor
from bus_seg.io.annotations.writers import SUFFIXES, AnnotatedImage, encode_annotation
from bus_seg.io.content_type import ContentType, classify_content
from bus_seg.io.files import is_dicom, is_video, summarize_reasons
from bus_seg.io.overlays import draw_prediction, encode_jpeg
from bus_seg.io.scan_types import PixelCalibration
from bus_seg.io.scans import open_scan
from bus_seg.utils.progress import track_progress

log = logging.getLogger(__name__)


class _Frame(NamedTuple):
    """One image to predict. A clip's frames are decoded in order; a single frame is left to a worker thread."""

    path: Path
    name: str
    frame_index: int | None = None
    image: np.ndarray | None = None
    calibration: PixelCalibration | None = None
    error: str = ""


class _FrameResult(NamedTuple):
    """The outcome for one frame. A file without `output` or `error` turned out to be a mask."""

    path: Path
    output: FrameOutput | None = None
    error: str = ""


def predict_files(
    predictor: Predictor,
    inputs: Sequence[str | Path],
    out: str | Path,
    spacing: Spacing | None = None,
    format: str = "png",
) -> tuple[int, list[str]]:
    """Predict files and write the results. Return the number of predicted files and a message for each failure.

    Args:
        predictor: Model to apply.
        inputs: Images, DICOM files, clips, or directories of them.
        out: Output directory. The results are added to those that it holds.
        spacing: Millimetres between rows and between columns. It overrides the files and their manifest.
        format: Annotation format: png, coco, labelme, nifti, nrrd or dicom-seg.
    """
    _check_format(format)
    return _predict_inputs(predictor, Inputs.find(inputs, with_spacing=not spacing), out, spacing, format)


def predict_with_run(
    run: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path,
    spacing: Spacing | None = None,
    format: str = "png",
    **load_options: Any,
) -> tuple[int, list[str]]:
    """Load `run` in the fastest way for the number of inputs, and continue as `predict_files` does.

    `load_options` are passed to `Predictor.load`. On a CPU, this limits torch to one thread per call.
    """
    _check_format(format)
    files = Inputs.find(inputs, with_spacing=not spacing)
    predictor = Predictor.load(run, one_core_each=True, image_count=len(files.paths), **load_options)
    return _predict_inputs(predictor, files, out, spacing, format)


def _check_format(format: str) -> None:
    if format not in SUFFIXES:
        raise InputError(f"format must be one of {list(SUFFIXES)}, got {format!r}.")
    if format == "dicom-seg":
        from bus_seg.io.annotations.dicom_seg import import_highdicom

        import_highdicom()


def _predict_inputs(
    predictor: Predictor, files: Inputs, out: str | Path, spacing: Spacing | None, format: str
) -> tuple[int, list[str]]:
    writer, tally = PredictionWriter(out, format), _Tally(dict(files.excluded))
    processor = _FrameProcessor(predictor, files, writer.output.path, spacing, format)
    names = writer.claim_names(files.paths)
    named_paths = track_progress(zip(files.paths, names, strict=True), "Predicting", len(names))
    frames = (frame for path, name in named_paths for frame in _iter_frames(path, name))
    try:
        _write_results(predictor.predict_stream(frames, processor.prepare), writer, tally)
    finally:  # An interrupted call keeps the results that it has finished.
        writer.save()
    tally.log_summary(predictor.card.decoder.score_threshold)
    return len(tally.predicted - tally.failures.keys()), list(tally.failures.values())


def _iter_frames(path: Path, name: str) -> Iterator[_Frame]:
    try:
        if not (is_video(path) or is_dicom(path)) or not (scan := open_scan(path)).is_clip:
            yield _Frame(path, name)
            return
        for index, image in enumerate(scan.frames):
            yield _Frame(path, name, index, image, scan.calibration)
    except InputError as error:
        yield _Frame(path, name, error=str(error))


@dataclass(frozen=True)
class _FrameProcessor:
    """The work on one frame before and after the network, which runs in worker threads."""

    predictor: Predictor
    inputs: Inputs
    output_directory: Path
    spacing: Spacing | None
    format: str

    def prepare(self, frame: _Frame) -> PredictionRequest[_FrameResult] | _FrameResult:
        if frame.error:
            return _FrameResult(frame.path, error=frame.error)
        image, calibration = frame.image, frame.calibration
        if image is None or calibration is None:
            try:
                scan = open_scan(frame.path)
                image, calibration = next(scan.frames), scan.calibration
            except InputError as error:
                return _FrameResult(frame.path, error=str(error))
            may_be_mask = frame.path not in self.inputs.explicit_paths and not is_dicom(frame.path)
            if may_be_mask and classify_content(image) in (ContentType.MASK, ContentType.PROBABILITIES):
                return _FrameResult(frame.path)
        if spacing := self.spacing or self.inputs.cases[frame.path].spacing:
            calibration = PixelCalibration(spacing, calibration.top)
        return PredictionRequest(
            *self.predictor.card.preprocess(image), partial(self.encode, frame, image, calibration)
        )

    def encode(
        self, frame: _Frame, image: np.ndarray, calibration: PixelCalibration, prediction: Prediction
    ) -> _FrameResult:
        card, stem = self.predictor.card, format_stem(frame.name, frame.frame_index)
        is_frame = frame.frame_index is not None
        annotated = AnnotatedImage(
            stem, image, prediction, card.classes, frame.path, self.output_directory, calibration.spacing, is_frame
        )
        try:
            annotation = encode_annotation(annotated, self.format)
        except InputError as error:
            return _FrameResult(frame.path, error=str(error))
        overlay = draw_prediction(image, prediction, card.classes, card.decoder.score_threshold)
        annotation.files[OVERLAY_FILE.format(stem)] = encode_jpeg(overlay)
        rows = _build_rows(frame, prediction, card.classes, calibration)
        image_path = annotation.image or str(frame.path)
        rows[CASE_TABLE] = [
            build_case_row(self.inputs.cases[frame.path], stem, image_path, calibration.spacing, is_frame)
        ]
        return _FrameResult(frame.path, FrameOutput(frame.name, frame.frame_index, annotation, rows))


@dataclass
class _Tally:
    """The counts and messages that the command reports at its end."""

    excluded: dict[Path, str]
    predicted: set[Path] = field(default_factory=set)
    failures: dict[Path, str] = field(default_factory=dict)
    uncalibrated: dict[Path, str] = field(default_factory=dict)
    image_count: int = 0
    empty_count: int = 0
    has_malignancy: bool = False

    def add_image(self, path: Path, row: dict[str, Any]) -> None:
        self.predicted.add(path)
        self.image_count += 1
        self.empty_count += not row["found"]
        self.has_malignancy |= "malignancy" in row
        if "why_no_mm" in row:
            self.uncalibrated[path] = row["why_no_mm"]

    def log_summary(self, score_threshold: float) -> None:
        if self.excluded:
            log.info(
                "%d files excluded, which are not scans (%s).", len(self.excluded), summarize_reasons(self.excluded)
            )
        if self.uncalibrated:
            reasons = summarize_reasons(self.uncalibrated)
            log.warning("%d files are measured in pixels (%s).", len(self.uncalibrated), reasons)
        if self.image_count:
            message = "%d images, %d without a detection (score threshold %.3f). images.csv has each best score."
            log.info(message, self.image_count, self.empty_count, score_threshold)
        if self.has_malignancy:
            log.info("`malignancy` is for research, and is not a diagnosis.")


def _write_results(results: Iterable[_FrameResult], writer: PredictionWriter, tally: _Tally) -> None:
    current_name = None
    for path, output, error in results:
        if output is None:
            (tally.failures if error else tally.excluded)[path] = error or MASKS
        elif not writer.claim_stem(output.name, output.frame_index):
            stem = format_stem(output.name, output.frame_index)
            tally.failures[path] = f"{path}: the output name {stem} belongs to another file or frame. Rename the file."
        else:
            if current_name and current_name != output.name:
                writer.finish_input(current_name)
            current_name = output.name
            tally.add_image(path, output.rows[IMAGES_TABLE][0])
            writer.add_frame(output)
    if current_name:
        writer.finish_input(current_name)


def _build_rows(
    frame: _Frame, prediction: Prediction, classes: Sequence[str], calibration: PixelCalibration
) -> dict[str, list[dict[str, Any]]]:
    key = {"id": frame.name, "file": str(frame.path), "frame": frame.frame_index or 0}
    image_row = {
        **key,
        "found": bool(prediction.lesions),
        "confidence": round(prediction.confidence, 4),
        "doubt": round(prediction.doubt, 4),
        **_build_malignancy_cells(prediction.malignancy),
        **({"why_no_mm": calibration.problem} if calibration.problem else {}),
    }
    lesion_rows = [
        key
        | {"lesion": number, "confidence": round(lesion.score, 4), "class": classes[lesion.class_id - 1]}
        | dict(zip(("x0", "y0", "x1", "y1"), lesion.box, strict=True))
        | measure(lesion, calibration.spacing, calibration.top, calibration.aspect)
        | _build_malignancy_cells(lesion.malignancy)
        for number, lesion in enumerate(prediction.lesions, 1)
    ]
    return {IMAGES_TABLE: [image_row], LESIONS_TABLE: lesion_rows}


def _build_malignancy_cells(malignancy: float) -> dict[str, Any]:
    return {} if math.isnan(malignancy) else {"malignancy": round(malignancy, 4), "use": "research only"}
