"""Reader and writer of DICOM Segmentation (SEG) objects, which refer to their image by its UID."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.uid import UltrasoundImageStorage, generate_uid

from bus_seg.core.case import NORMAL, Region, Shape, Spacing
from bus_seg.core.errors import InputError
from bus_seg.io.annotations.class_names import normalize_class_name
from bus_seg.io.annotations.sources import Annotation, ClassFilter
from bus_seg.io.dicom import count_frames, find_nested_tag, iter_public_elements, read_tags, translate_dicom_errors
from bus_seg.io.dicom_calibration import read_calibration
from bus_seg.io.images import MAX_PIXELS, check_size
from bus_seg.io.masks import STAMP_PREFIX, compute_stamp

MAX_VALUES = 10 * MAX_PIXELS  # over all frames
# A SEG repeats these tags of its image. They may be empty, but must be present.
PATIENT_AND_STUDY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime",
    "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
REFERENCE_TAGS = (
    "SpecificCharacterSet", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "Modality", "Rows", "Columns",
    "LossyImageCompression", "StudyDescription", *PATIENT_AND_STUDY,
)  # fmt: skip
PATIENT_GROUPS = (0x0010, 0x0012)  # patient, clinical trial and de-identification tags
POSITION_TAGS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "FrameOfReferenceUID")


@dataclass(frozen=True)
class SegFrames:
    """The frames of a SEG that annotate one image.

    Args:
        path: The SEG file.
        frames: Pairs of frame index and segment number. In a label map, the number 0 stands for all segments.
    """

    path: Path
    frames: tuple[tuple[int, int], ...]

    def draw(self, shape: Shape) -> Iterator[Region]:
        """Yield a region for each frame and segment, at the file's own size."""
        with translate_dicom_errors(self.path):
            seg = pydicom.dcmread(self.path)
            pixels = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
            is_label_map, threshold = _is_label_map(seg), seg.get("MaximumFractionalValue", 1) / 2
            for frame, segment, name in self._list_segments():
                yield Region(name, pixels[frame] == segment if is_label_map else pixels[frame] > threshold)

    def list_class_names(self) -> list[str | None]:
        """Return the labels of the segments."""
        return [name for *_, name in self._list_segments()]

    def select_classes(self, is_selected: ClassFilter) -> SegFrames:
        """Return a source without the other segments."""
        segments = self._list_segments()
        frames = tuple((frame, segment) for frame, segment, name in segments if is_selected(name))
        return self if len(frames) == len(segments) else replace(self, frames=frames)

    def _list_segments(self) -> list[tuple[int, int, str | None]]:
        segments = read_tags(self.path).SegmentSequence
        names = {segment.SegmentNumber: normalize_class_name(segment.get("SegmentLabel", "")) for segment in segments}
        return [
            (frame, number, name)
            for frame, segment in self.frames
            for number, name in names.items()
            if number and segment in (0, number) and name != NORMAL
        ]


def read_seg(path: Path) -> list[Annotation]:
    """Return an annotation for each image to which the SEG at `path` refers."""
    seg = read_tags(path)
    with translate_dicom_errors(path):
        check_size(seg.Columns, seg.Rows, path)
        if seg.Rows * seg.Columns * count_frames(seg) > MAX_VALUES:
            raise InputError(
                f"{path}: is over the limit of {MAX_VALUES:,} pixels in all frames. Save one SEG per image."
            )
        shared = next(iter(seg.get("SharedFunctionalGroupsSequence", [])), pydicom.Dataset())
        uids = {element.value for element in iter_public_elements(seg) if element.keyword == "ReferencedSOPInstanceUID"}
        numbers = {segment.SegmentNumber for segment in seg.SegmentSequence}
        frames: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, frame in enumerate(seg.get("PerFrameFunctionalGroupsSequence") or [shared]):
            uid = find_nested_tag(frame, "ReferencedSOPInstanceUID") or (min(uids) if len(uids) == 1 else None)
            if not uid:
                raise InputError(f"{path}: frame {index} refers to no image. Create the SEG from its source image.")
            stored = (find_nested_tag(group, "ReferencedSegmentNumber") for group in (frame, shared))
            number = 0 if _is_label_map(seg) else int(next(filter(None, stored), 1))
            if number and number not in numbers:
                raise InputError(f"{path}: frame {index} has segment {number}, not one of {sorted(numbers)}.")
            frames[str(uid)].append((index, number))
        if (stamp := seg.get("ContentDescription") or "").startswith(STAMP_PREFIX):
            is_prediction = stamp == compute_stamp(pydicom.dcmread(path).PixelData)
        else:
            is_prediction = {item.get("SegmentAlgorithmType") for item in seg.SegmentSequence} == {"AUTOMATIC"}
        shape = (seg.Rows, seg.Columns)
    return [
        Annotation(path, path.name, (SegFrames(path, tuple(pairs)),), is_prediction, uid, shape)
        for uid, pairs in frames.items()
    ]


def build_derived_image(
    image: np.ndarray, name: str, spacing: Spacing | None, source: pydicom.Dataset | None
) -> pydicom.Dataset:
    """Return a DICOM image for a SEG to refer to, where a raster image or one frame of a clip is annotated.

    Args:
        image: H x W uint8.
        name: The output name, from which the UID is derived together with the pixels.
        spacing: Millimetres between rows and between columns.
        source: Header of the DICOM clip, whose patient and study the image joins.
    """
    derived = _copy_tags(source, ("SpecificCharacterSet", "StudyInstanceUID", *PATIENT_AND_STUDY))
    uid = generate_uid(entropy_srcs=[name, compute_stamp(image.tobytes())])
    derived.set_pixel_data(image, "MONOCHROME2", 8)
    derived.SOPClassUID, derived.SOPInstanceUID, derived.Modality = UltrasoundImageStorage, uid, "US"
    derived.file_meta.MediaStorageSOPInstanceUID, derived.ImageType = uid, ["DERIVED", "SECONDARY"]
    if spacing:
        derived.PixelSpacing = [round(step, 8) for step in spacing]
    return _add_required_tags(derived)


def encode_seg(labels: np.ndarray, classes: Sequence[str], image: pydicom.Dataset, is_prediction: bool) -> bytes:
    """Encode a binary SEG with a segment for each class.

    Args:
        labels: H x W label map.
        classes: Class names, in the order of their ids.
        image: Header of the annotated single-frame image.
        is_prediction: Whether to mark the segments as automatic, and to stamp the file.
    """
    from pydicom.sr.codedict import codes  # slow to import

    highdicom = import_highdicom()
    software = version("bus-seg")
    algorithm = highdicom.AlgorithmIdentificationSequence("bus_seg", codes.DCM.ArtificialIntelligence, software)
    origin = ("AUTOMATIC", algorithm) if is_prediction else ("MANUAL",)
    category, lesion_type = codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Lesion
    seg = highdicom.seg.Segmentation(
        [_build_reference(image)],
        labels,
        "BINARY",
        [highdicom.seg.SegmentDescription(n, c[:64], category, lesion_type, *origin) for n, c in enumerate(classes, 1)],
        series_instance_uid=generate_uid(),
        series_number=1,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer="bus_seg",
        manufacturer_model_name="bus_seg",
        software_versions=software,
        device_serial_number="0",
        series_description="Research use only",
        omit_empty_frames=False,
    )
    for element in iter_public_elements(seg):
        if element.keyword == "ReferencedSOPClassUID":
            element.value = image.SOPClassUID
    for measures in seg.SharedFunctionalGroupsSequence[0].get("PixelMeasuresSequence", []):
        measures.SliceThickness = measures.get("SliceThickness") or 1  # readers require one; ITK assumes 1 mm too
    if not all(name.isascii() for name in classes):
        seg.SpecificCharacterSet = "ISO_IR 192"
    if is_prediction:
        seg.ContentDescription = compute_stamp(seg.PixelData)
    return encode_dicom(seg)


def encode_dicom(dataset: pydicom.Dataset) -> bytes:
    """Return the bytes of a DICOM file that holds `dataset`."""
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def import_highdicom() -> Any:
    """Return the optional module `highdicom`, or raise an `InputError` that names the extra to install."""
    try:
        import highdicom
    except ImportError:
        raise InputError('Writing DICOM SEG requires the extra "dicom": pip install ".[dicom]"') from None
    return highdicom


def _is_label_map(seg: pydicom.Dataset) -> bool:
    return seg.get("SegmentationType") == "LABELMAP"


def _build_reference(image: pydicom.Dataset) -> pydicom.Dataset:
    """Describe `image` as a plain single-frame image, since highdicom requires tags that scanners' files often lack."""
    reference = _copy_tags(image, REFERENCE_TAGS)
    for group in PATIENT_GROUPS:
        reference.update(deepcopy(image.group_dataset(group)))
    reference.SOPClassUID = UltrasoundImageStorage
    geometry = {keyword: find_nested_tag(image, keyword) for keyword in POSITION_TAGS}
    if read_calibration(image).problem or not geometry["PixelSpacing"]:
        return _add_required_tags(reference)
    for keyword in POSITION_TAGS if all(geometry.values()) else ["PixelSpacing"]:
        setattr(reference, keyword, geometry[keyword])
    reference.SliceThickness = find_nested_tag(image, "SliceThickness") or 1
    return _add_required_tags(reference)


def _copy_tags(source: pydicom.Dataset | None, keywords: Sequence[str]) -> pydicom.Dataset:
    copy = pydicom.Dataset()
    for keyword in keywords:
        if source and keyword in source:
            setattr(copy, keyword, source.get(keyword))
    return copy


def _add_required_tags(image: pydicom.Dataset) -> pydicom.Dataset:
    """Add the tags that the standard requires and that anonymisers remove."""
    for keyword in PATIENT_AND_STUDY:
        image.setdefault(keyword, "")
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID"):
        setattr(image, keyword, image.get(keyword) or generate_uid(entropy_srcs=[image.SOPInstanceUID, keyword]))
    return image
