import numpy as np
import pytest
import SimpleITK as sitk

from bus_seg import InputError
from bus_seg.io.volumes import read_header, read_voxels, write_volume
from tests.support import make_dicom

VOXELS, SPACING = np.random.default_rng(0).integers(256, size=(5, 60, 70), dtype=np.uint8), (0.5, 0.1, 0.25)


def write_series(directory, indices=range(5)):
    directory.mkdir()
    for index in indices:
        data = make_dicom(VOXELS[index])
        data.SeriesInstanceUID, data.PixelSpacing = "1.2.3", list(SPACING[1:])
        data.ImageOrientationPatient, data.ImagePositionPatient = [0, 1, 0, 0, 0, -1], [7 - index / 2, 8, 9]
        data.save_as(directory / f"IM{index * 3 % 5}", enforce_file_format=True)
    return directory


@pytest.mark.parametrize("name", ["a.nrrd", "ä (1).nii", "a.nii.gz", "a.mha"])
def test_volume_round_trips_and_truncation_is_rejected(tmp_path, name):
    write_volume(path := tmp_path / name, VOXELS, SPACING)
    header = read_header(path)
    assert header.spacing == pytest.approx(SPACING)
    assert np.array_equal(read_voxels(header), VOXELS)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match="truncated"):
        read_voxels(read_header(path))


def test_dicom_series_matches_itk(tmp_path):
    directory = write_series(tmp_path / "series")
    header, reference = (
        read_header(directory),
        sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))),
    )
    assert np.array_equal(read_voxels(header), sitk.GetArrayFromImage(reference))
    assert header.spacing == pytest.approx(SPACING)
    assert header.to_physical(np.array([3.5, 20.5, 40.5])) == pytest.approx([7 - 1.5, 8 + 10, 9 - 2])
    with pytest.raises(InputError, match="missing or repeated"):
        read_header(write_series(tmp_path / "gap", [0, 1, 3, 4]))


def test_multi_frame_dicom_is_read_as_volume(tmp_path):
    data = make_dicom(VOXELS)
    data.PixelSpacing, data.SpacingBetweenSlices = list(SPACING[1:]), SPACING[0]
    data.save_as(tmp_path / "IM1", enforce_file_format=True)
    header = read_header(tmp_path / "IM1")
    assert header.spacing == pytest.approx(SPACING)
    assert np.array_equal(read_voxels(header), VOXELS)


def test_volume_over_size_limit_is_rejected(tmp_path):
    (tmp_path / "a.nrrd").write_text("NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2000 2000 2000\nencoding: raw\n\n")
    with pytest.raises(InputError, match="outside the limit"):
        read_header(tmp_path / "a.nrrd")


def test_signed_slices_keep_their_values(tmp_path):
    voxels = VOXELS.astype(np.int16) * 12
    voxels[1, 0, 0] = -1
    for index, plane in enumerate(voxels):
        data = make_dicom(plane, bits=16)
        data.InstanceNumber = index
        data.save_as(tmp_path / f"IM{index}", enforce_file_format=True)
    assert np.array_equal(read_voxels(read_header(tmp_path)), voxels)
