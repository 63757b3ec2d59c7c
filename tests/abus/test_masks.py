import itertools

import numpy as np
import pytest
import SimpleITK as sitk

from bus_seg import InputError
from bus_seg.abus import load_volumes
from bus_seg.abus.lesions import read_lesions

SHAPE, SPACING = (10, 12, 14), (0.3, 0.2, 0.5)  # array order; i, j, k
LESION_EDGES = [1, 2, 8, 4, 6, 13]
RAS = (-1, 0, 0, 0, -1, 0, 0, 0, 1)
ROTATED = sitk.Euler3DTransform((0, 0, 0), 0.2, -0.3, 0.4).GetMatrix()


def make_mask(value=1, dtype="u1"):
    mask = np.zeros(SHAPE, dtype)
    mask[1:4, 2:6, 8:13] = value
    return mask


def make_image(array, origin=(0, 0, 0), direction=None, spacing=SPACING):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction or image.GetDirection())
    return image


def read_edges(root, mask, header="", rows=("",), **volume_geometry):
    """Write a volume, its mask and a manifest with the further columns `header`, and return the lesions' edges."""
    sitk.WriteImage(make_image(np.ones(SHAPE, "u1"), **volume_geometry), root / "scan.nrrd")
    sitk.WriteImage(mask, root / "mask.nii.gz")
    (root / "manifest.csv").write_text(
        "\n".join([f"volume,mask,{header}", *(f"scan.nrrd,mask.nii.gz,{r}" for r in rows)])
    )
    (volume,) = load_volumes(root)
    return [lesion.box.edges.tolist() for lesion, _ in read_lesions(volume, volume.read_header())]


@pytest.mark.parametrize("geometry", [{}, {"origin": (10, -20, 30), "direction": ROTATED}, {"direction": RAS}])
def test_mask_is_reoriented_from_all_48_orientations(tmp_path, geometry):
    mask = make_image(make_mask(), **geometry)
    for order, flips in itertools.product(itertools.permutations(range(3)), itertools.product((False, True), repeat=3)):
        reoriented = sitk.Flip(sitk.PermuteAxes(mask, order), flips)
        assert read_edges(tmp_path, reoriented, **geometry) == [LESION_EDGES], (order, flips)


def test_cropped_mask_is_placed_by_its_origin(tmp_path):
    cropped = sitk.DICOMOrient(make_image(make_mask())[7:14, 1:7, 1:5], "RAS")
    assert read_edges(tmp_path, cropped) == [LESION_EDGES]


@pytest.mark.parametrize("geometry", [{}, {"direction": RAS, "spacing": (1, 1, 1)}])
def test_mask_without_geometry_is_read_by_index(tmp_path, geometry):
    mask = make_image(make_mask(), **geometry)
    assert read_edges(tmp_path, mask, origin=(10, -20, 30), direction=ROTATED) == [LESION_EDGES]


def test_ambiguous_orientation_needs_mask_alignment(tmp_path):
    mask = make_image(make_mask(), direction=RAS)  # as nibabel saves an array with a diagonal affine
    with pytest.raises(InputError, match=r"`mask_alignment` to `index`.*`direction`"):
        read_edges(tmp_path, mask)
    assert read_edges(tmp_path, mask, "mask_alignment", ["index"]) == [LESION_EDGES]
    assert read_edges(tmp_path, mask, "mask_alignment", ["Direction"]) == [[1, 6, 1, 4, 10, 6]]
    with pytest.raises(InputError, match="places it elsewhere"):
        read_edges(tmp_path, make_image(make_mask(), origin=(50, 0, 0)), origin=(10, 0, 0))


@pytest.mark.parametrize(("peak", "dtype"), [(255, "u1"), (1, "f4"), (255, "f4")])
def test_interpolated_mask_is_thresholded_at_half(tmp_path, peak, dtype):
    halo = np.zeros(SHAPE)
    halo[0:5, 1:7, 7:14] = np.linspace(0.02, 0.4, 210).reshape(5, 6, 7)
    mask = (peak * np.maximum(halo, make_mask())).astype(dtype)
    assert read_edges(tmp_path, make_image(mask)) == [LESION_EDGES]


def test_several_mask_values_are_instances_or_need_mask_value(tmp_path):
    mask = make_mask(2)
    mask[6:9, 7:10, 0:3] = 1
    assert read_edges(tmp_path, make_image(mask)) == [LESION_EDGES, [6, 7, 0, 9, 10, 3]]
    mask[4:6, 0:10, 0:14] = 1  # other tissue, which touches the lesion
    with pytest.raises(InputError, match=r"values \[1, 2\].*`mask_value`"):
        read_edges(tmp_path, make_image(mask))
    assert read_edges(tmp_path, make_image(mask), "mask_value", ["2"]) == [LESION_EDGES]


@pytest.mark.parametrize(
    ("mask", "pathology", "message"),
    [
        (make_mask(0), "malignant", "lesion-free or unannotated"),
        (make_mask(), "normal", "pathology='normal' and a lesion"),
        (1 - make_mask(), "", "over 50% of its voxels"),
    ],
)
def test_mask_that_contradicts_its_row_is_rejected(tmp_path, mask, pathology, message):
    with pytest.raises(InputError, match=message):
        read_edges(tmp_path, make_image(mask), "pathology", [pathology])
