"""`bus-seg export`: conversion of a run to ONNX, in the fastest precision that passes validation."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bus_seg.core.errors import InputError
from bus_seg.datasets.samples import Sample
from bus_seg.datasets.sources import reload_samples
from bus_seg.datasets.subsets import TRAIN, VAL
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.inference.card import ModelCard
from bus_seg.inference.export_validation import ExportValidator, generate_probes
from bus_seg.inference.onnx_files import quantize_onnx, write_onnx
from bus_seg.inference.runs import find_members, resolve_run
from bus_seg.inference.torch_runtime import TorchRuntime, load_module
from bus_seg.io.tables import read_result_rows
from bus_seg.storage.outputs import OutputDirectory
from bus_seg.storage.run_directory import RunDirectory, read_versioned_json

EXPORT_FILES = ("model.onnx", "seen.npz", "model.json")
CALIBRATION_IMAGE_COUNT = 64
DYNAMIC_EXAMPLE_SHAPE = (128, 192)  # Unequal sides keep the exporter from tying height to width.


def export(
    run: str | Path,
    out: str | Path,
    data_dir: str | Path | None = None,
    int8: bool = False,
    bfloat16: bool = True,
    trust: bool = False,
) -> dict[str, Any]:
    """Write an export atomically, and return the `export` field of its model.json (for an ensemble, the last one).

    Args:
        run: See `Predictor.load`.
        out: Output directory.
        data_dir: Location of the run's data, if it has moved. Without the data, only simulated images are checked.
        int8: Whether to try INT8, which needs the data.
        bfloat16: Whether to try bfloat16.
        trust: See `Predictor.load`.
    """
    members, root = find_members(run), resolve_run(run)
    prefixes = [f"{'_'.join(member.path.relative_to(root).parts)}/" if len(members) > 1 else "" for member in members]
    output = OutputDirectory(out, "export", [prefix + name for prefix in prefixes for name in EXPORT_FILES])
    files: dict[str, bytes] = {}
    for prefix, member in zip(prefixes, members, strict=True):
        card = ModelCard.read(member.card)
        if card.export:
            raise InputError(f"{run}: is an export already. Give the run that it came from.")
        samples = _reload_split(member, data_dir)
        if not samples and (int8 or data_dir):
            remedy = "Give their location as --data-dir" if member.split.is_file() else "Omit --int8 and --data-dir"
            raise InputError(f"{member.path}: its training images were not found unchanged. {remedy}.")
        with tempfile.TemporaryDirectory() as directory:
            path, record = _convert(member, card, samples, Path(directory), int8, bfloat16, trust)
            contents = (
                path.read_bytes(),
                TrainingIndex.load(member.training_index).to_bytes(),  # Files of old formats can reveal patient ids.
                replace(card, module={}, export=record).to_json().encode(),
            )
        files |= {prefix + name: content for name, content in zip(EXPORT_FILES, contents, strict=True)}
    output.replace(files)
    return record


def _reload_split(run: RunDirectory, data_dir: str | Path | None) -> dict[str, list[Sample]]:
    """Return the run's training and validation samples by subset, or {} if they are not found unchanged."""
    subsets = {(row["dataset"], row["id"]): row["split"] for row in read_result_rows(run.split)}
    directory = Path(data_dir).expanduser() if data_dir else None
    summary = read_versioned_json(run.summary) if subsets and run.is_finished else {"datasets": {}}
    names = dict.fromkeys(name for name, _ in subsets)
    datasets = [reload_samples(name, summary, directory) if name in summary["datasets"] else [] for name in names]
    if not (datasets and all(datasets)):
        return {}
    samples = {
        (sample.case.dataset, name): sample
        for dataset in datasets
        for sample in dataset
        for name in (sample.case.id, sample.case.alias)
    }
    return {name: [samples[key] for key in subsets if subsets[key] == name and key in samples] for name in (TRAIN, VAL)}


def _convert(
    run: RunDirectory,
    card: ModelCard,
    samples: dict[str, list[Sample]],
    directory: Path,
    int8: bool,
    bfloat16: bool,
    trust: bool,
) -> tuple[Path, dict[str, Any]]:
    """Write ONNX files to `directory`, and return the fastest valid one with its `export` field."""
    module, path = load_module(run, card, trust).eval(), directory / "float32.onnx"
    size, is_dynamic = card.preprocess.size, card.preprocess.resize == "rectangle"
    example = np.zeros((1, 1, *(DYNAMIC_EXAMPLE_SHAPE if is_dynamic else (size, size))), np.uint8)
    write_onnx(module, example, path, is_dynamic)
    probes = generate_probes(card.preprocess, directory / "probes")
    validator = ExportValidator(card, TorchRuntime(module, "cpu"), probes, samples.get(VAL, []))
    record = validator.validate_float32(path)
    candidates = {"bfloat16": path} if bfloat16 else {}
    if int8:
        indices = np.random.default_rng(0).permutation(len(samples[TRAIN]))[:CALIBRATION_IMAGE_COUNT]
        images = [card.preprocess(samples[TRAIN][index].image())[0] for index in indices]
        candidates["int8"] = directory / "int8.onnx"
        quantize_onnx(path, images, candidates["int8"])
    for precision, candidate in candidates.items():
        if update := validator.try_precision(precision, candidate, record):
            path, record = candidate, record | update
    return path, record
