"""Files from other people's software give, through `convert`, what the notes of their folder state."""

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK

from monai_ext.cli import main
from tests.support.clinical import LPS, assert_same, load


@pytest.fixture
def files(real_data):
    return real_data / "clinical_formats"


@pytest.fixture
def convert(files, tmp_path):
    def run(source, target="out.nii", reference=None):
        more = ["--reference", str(files / reference)] if reference else []
        assert main(["convert", str(files / source), str(tmp_path / target), *more]) == 0
        return tmp_path / target

    return run


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        *[(f"ibsi_rtstruct/{name}/series", "../image.nii.gz") for name in ("STS_002_PET", "STS_025_MR_T1")],
        *[(f"dicom2nifti/{name}", f"../{name}.nii.gz") for name in ("hitachi", "hyperfine_enhanced", "jpeg_lossless")],
        *[(f"dcmqi/{name}/ct", ".") for name in ("abdomen", "23x38x3", "24x38x3")],
        *[(f"dcmqi/{name}/mf.dcm", "../ct") for name in ("23x38x3", "24x38x3")],
        ("elastix/3DCT_lung_baseline_small.mha", "."),
        ("elastix/fixed.mhd", "."),
        ("slicerio/CTChest4.nrrd", "."),
        ("dcm_qa_ct/philips_tilt_Tilt_1.nii.gz", "."),
    ],
)
def test_images(files, convert, capsys, source, expected):
    assert_same(load(convert(source)), load((files / source / expected).resolve()), rtol=1e-6)
    assert ("Note" in capsys.readouterr().err) == source.endswith("fixed.mhd")  # which gives no voxel size


def test_a_tilted_gantry_leaves_each_slice_where_its_header_says(files, convert, capsys):
    array, affine = load(convert("dcm_qa_ct/philips_tilt"))
    assert "18.5 degrees of gantry tilt, with slices 2.37 mm apart" in capsys.readouterr().err
    for level, path in enumerate(sorted((files / "dcm_qa_ct/philips_tilt").iterdir())):
        dataset = pydicom.dcmread(path)
        steps = np.reshape(dataset.ImageOrientationPatient, (2, 3)).T * dataset.PixelSpacing[::-1]
        assert np.allclose((LPS @ affine @ [0, 0, level, 1])[:3], dataset.ImagePositionPatient, atol=0.01)
        assert np.allclose((LPS @ affine)[:3, :2], steps, atol=1e-5)
        assert np.array_equal(array[..., level].T, SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[0])


@pytest.mark.parametrize(
    ("folder", "source", "image", "expected", "count"),
    [
        ("dcmqi/abdomen", "liver.dcm", "ct", "liver_seg.nrrd", 107098),
        *[("dcmqi/23x38x3", "label.seg", image, "label.nrrd", 322) for image in ("ct", "mf.dcm")],
        *[("dcmqi/24x38x3", "label.seg", image, "label.nrrd", 315) for image in ("ct", "mf.dcm")],
        ("dcmqi/23x38x3", "label.nrrd", "ct", "label.nrrd", 322),
        ("ibsi_rtstruct/STS_025_MR_T1", "RS.dcm", "series", "mask.nii.gz", 9655),
        ("ibsi_rtstruct/STS_025_MR_T1", "RS.dcm", "image.nii.gz", "mask.nii.gz", 9655),
        ("ibsi_rtstruct/STS_002_PET", "RS.dcm", "series", "mask.nii.gz", 555),
    ],
)
def test_one_structure(files, convert, capsys, folder, source, image, expected, count):
    array, affine = load(convert(f"{folder}/{source}", reference=f"{folder}/{image}"))
    mask, place = load(files / folder / expected)
    assert_same((array > 0, affine), (mask > 0, place))
    assert np.count_nonzero(array) == count
    assert ("Note" in capsys.readouterr().err) == (image == "mf.dcm")  # a copy of the series, under another UID


def test_a_sparse_label_map_seg(files, convert):
    expected, affine = load(files / "dcmqi/24x38x3/sparse_labelmap_ppv5_seg.nrrd")
    written = convert("dcmqi/24x38x3/sparse-labelmap-ppv5.dcm", reference="dcmqi/24x38x3/ct")
    assert_same(load(written), (expected * (expected != 5), affine))


def test_overlapping_segments_are_all_kept(files, convert):
    masks = [load(path) for path in convert("dcmqi/abdomen/partial_overlaps.dcm", "out", "dcmqi/abdomen/ct").iterdir()]
    layers = [load(files / f"dcmqi/abdomen/partial_overlaps-{number}.nrrd") for number in (1, 2, 3)]
    expected = [(array == value, affine) for array, affine in layers for value in np.unique(array)[1:]]
    assert len(masks) == 5 and sum(mask.sum() for mask, _ in masks) == 43639
    for pair in zip(*(sorted(found, key=lambda mask: mask[0].sum()) for found in (masks, expected)), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(("name", "count"), [("Segmentation", 7), ("SegmentationOverlapping", 8)])
@pytest.mark.parametrize("reference", [None, "slicerio/CTChest4.nrrd"])
def test_slicer_segments(files, convert, name, count, reference):
    folder = convert(f"slicerio/{name}.seg.nrrd", "out", reference)
    array, header = nrrd.read(str(files / f"slicerio/{name}.seg.nrrd"))
    layers, affine = array.reshape(-1, 128, 128, 34), load(files / "slicerio/CTChest4.nrrd")[1]
    assert len(list(folder.iterdir())) == count
    for number in range(count):
        title, layer, value = (header[f"Segment{number}_{key}"] for key in ("Name", "Layer", "LabelValue"))
        mask = nib.load(folder / f"{title}.nii.gz")
        assert_same((mask.get_fdata(), mask.affine), (layers[int(layer)] == int(value), affine))
