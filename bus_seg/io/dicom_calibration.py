"""Pixel spacing from DICOM tags."""

import math

import numpy as np
import pydicom

from bus_seg.core.case import MAX_SPACING_MM
from bus_seg.io.dicom import find_nested_tag
from bus_seg.io.scan_types import PixelCalibration

# Codes of the US Region Calibration module (PS3.3, C.8.5.5).
FORMAT_2D, TYPE_TISSUE, TYPE_COLOUR_FLOW, UNIT_CM = 1, 1, 2, 3
SPACING_TOLERANCE = 0.02  # relative, between tags that give the same length


def read_calibration(header: pydicom.Dataset) -> PixelCalibration:
    """Return the calibration from the 2D ultrasound regions of a `header`, or else from its Pixel Spacing.

    Tags that are malformed, or that contradict the image or each other, give no spacing and a `problem`.
    """
    try:
        return _parse_calibration(header)
    except Exception:  # pydicom parses values lazily and raises many types; the pixels are still usable
        return PixelCalibration(problem="its calibration tags are malformed")


def _parse_calibration(header: pydicom.Dataset) -> PixelCalibration:
    planar = [r for r in header.get("SequenceOfUltrasoundRegions") or [] if r.get("RegionSpatialFormat") == FORMAT_2D]
    tissue, flow = ([r for r in planar if r.get("RegionDataType") == code] for code in (TYPE_TISSUE, TYPE_COLOUR_FLOW))
    regions = tissue or flow
    # Pixel Aspect Ratio is vertical then horizontal (C.7.6.3.1.7), and Pixel Spacing rows then columns (10.7.1.3).
    vertical, horizontal = map(float, header.get("PixelAspectRatio") or (0, 0))
    aspect = vertical / horizontal if vertical > 0 and horizontal > 0 else None
    spacings = [
        (round(abs(region.PhysicalDeltaY) * 10, 9), round(abs(region.PhysicalDeltaX) * 10, 9))
        for region in regions
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == UNIT_CM
    ]
    # Converters write 1 x 1 mm as a placeholder; no breast scanner is that coarse.
    if (pixel_spacing := tuple(map(float, find_nested_tag(header, "PixelSpacing") or (1, 1)))) != (1, 1):
        spacings.append((pixel_spacing[0], pixel_spacing[-1]))
    problem = ""
    # The index of the last column is Columns - 1, but scanners also write Columns.
    if any(
        region.get("RegionLocationMaxX1", 0) > header.Columns or region.get("RegionLocationMaxY1", 0) > header.Rows
        for region in regions
    ):
        problem = "its calibrated region is larger than the image, so the image was resized or cropped"
    elif not all(0 < step <= MAX_SPACING_MM for spacing in spacings for step in spacing):
        problem = f"its spacing is not between 0 and {MAX_SPACING_MM} mm"
    elif spacings and not np.allclose(spacings, spacings[0], rtol=SPACING_TOLERANCE, atol=0):
        problem = "its regions or tags give different spacings"
    elif spacings and aspect and not math.isclose(aspect, spacings[0][0] / spacings[0][1], rel_tol=SPACING_TOLERANCE):
        problem = "its Pixel Aspect Ratio contradicts its spacing"
    if problem or not spacings:
        return PixelCalibration(aspect=aspect or 1.0, problem=problem)
    return PixelCalibration(spacings[0], min((region.get("RegionLocationMinY0", 0) for region in tissue), default=0))
