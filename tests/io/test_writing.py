"""What we write is read back by another library than the one that wrote it."""

import highdicom
import metaimageio
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image, ImageSequence
from scipy.spatial.transform import Rotation
from skimage.draw import polygon2mask

from monai_ext.errors import DataError, SettingError
from monai_ext.io import read_volume, write_volume
from monai_ext.io.geometry import Grid
from monai_ext.io.label_files import read_structures, write_labels
from monai_ext.io.volumes import read_grid
from monai_ext.labels import color_of
from tests.support import clinical
from tests.support.clinical import LPS, assert_same, load

ARRAY = np.random.RandomState(0).randint(-1000, 3000, (23, 38, 4)).astype(np.int16)
LABELS = np.zeros(ARRAY.shape, np.uint16)
LABELS[:12, 3:20, :2], LABELS[3:9, 6:15, 1], LABELS[5:7, 8:10, 1], LABELS[15:, 30:, 3] = 2, 0, 2, 300
NAMES = {"background": 0, "left kidney": 2, "absent": 5, "tumor": 300}
AXIAL = np.array([[-0.5, 0, 0, 10], [0, -0.75, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
OBLIQUE, TILTED = AXIAL.copy(), AXIAL.copy()
OBLIQUE[:3], TILTED[1, 2] = Rotation.from_rotvec([0.3, 1.2, -0.4]).as_matrix() @ AXIAL[:3], 0.7
AFFINES = {"axial": AXIAL, "oblique": OBLIQUE, "tilted": TILTED, "mirrored": OBLIQUE * [-1, 1, 1, 1]}
GRID = Grid(ARRAY.shape, 1, OBLIQUE)


@pytest.fixture(params=["axial", "oblique", "tilted", "enhanced"])
def source(request, tmp_path):
    write = clinical.write_enhanced if request.param == "enhanced" else clinical.write_series
    write(tmp_path / "ct", ARRAY, AFFINES.get(request.param, OBLIQUE))
    return tmp_path / "ct"


def position_of(source, reference):
    """Of the slice that an item names."""
    datasets = map(pydicom.dcmread, source.iterdir() if source.is_dir() else [source])
    (dataset,) = (one for one in datasets if one.SOPInstanceUID == reference.ReferencedSOPInstanceUID)
    assert dataset.SOPClassUID == reference.ReferencedSOPClassUID
    if source.is_file():
        dataset = dataset.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1].PlanePositionSequence[0]
    return dataset.ImagePositionPatient


def indices_of(points, grid):
    return np.linalg.solve((LPS @ grid.affine)[:3, :3], (np.reshape(points, (-1, 3)) - (LPS @ grid.affine)[:3, 3]).T).T


@pytest.mark.parametrize("name", ["a.nii", "a.NII.GZ", "é a.nrrd", "a.mha"])
@pytest.mark.parametrize("place", AFFINES)
def test_volumes(tmp_path, name, place):
    for dtype in ("u1", "i2", "u2", "i4", "f4", "f8"):
        write_volume(tmp_path / name, ARRAY.astype(dtype), Grid(ARRAY.shape, 1, AFFINES[place]))
        ours = read_volume(tmp_path / name)
        theirs = load((tmp_path / name).rename(tmp_path / name.lower()))
        for array, affine in (theirs, (ours.array[0], ours.grid.affine)):
            assert np.array_equal(array, ARRAY.astype(dtype)) and array.dtype == dtype and not ours.grid.notes
            assert np.allclose(affine, AFFINES[place], atol=1e-5)


def test_nifti_is_read_by_itk_too(tmp_path):
    write_volume(tmp_path / "a.nii.gz", ARRAY, GRID)
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "a.nii.gz"), tmp_path / "a.nrrd")
    assert_same(load(tmp_path / "a.nrrd"), (ARRAY, OBLIQUE))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("depth", [1, 4])
def test_channels_and_single_slices(tmp_path, count, depth):
    array = np.stack([ARRAY[..., :depth] + number for number in range(count)]).astype(np.float32)
    for name in ("a.nrrd", "a.mha", "a.tif", "a.nii"):
        write_volume(tmp_path / name, array, GRID)
        volume = read_volume(tmp_path / name)
        assert np.array_equal(volume.array, array) and np.allclose(volume.grid.spacing, GRID.spacing)
    assert np.array_equal(nrrd.read(str(tmp_path / "a.nrrd"))[0].squeeze(), array.squeeze())
    assert np.array_equal(metaimageio.read(str(tmp_path / "a.mha"))[0].T.squeeze(), array.squeeze())
    with Image.open(tmp_path / "a.tif") as image:
        pages = np.stack([np.asarray(page) for page in ImageSequence.Iterator(image)])
    assert np.array_equal(pages.reshape(count, depth, 38, 23).transpose(0, 3, 2, 1), array)


@pytest.mark.parametrize(
    ("name", "error"),
    [("a.mhd", SettingError), ("a.nhdr", SettingError), ("a.hdr", SettingError), ("a.dcm", DataError)],
)
def test_what_is_not_written(tmp_path, name, error):
    with pytest.raises(error, match=name):
        write_volume(tmp_path / name, ARRAY, GRID)
    assert not list(tmp_path.iterdir())


def test_slicer_gets_names_and_colors(tmp_path):
    write_labels(tmp_path / "a.seg.nrrd", LABELS, GRID, NAMES)
    assert_same(load(tmp_path / "a.seg.nrrd"), (LABELS, OBLIQUE))
    header = nrrd.read_header(str(tmp_path / "a.seg.nrrd"))
    for number, (name, value) in enumerate(list(NAMES.items())[1:]):
        assert (header[f"Segment{number}_Name"], header[f"Segment{number}_LabelValue"]) == (name, str(value))
        assert np.allclose(np.float32(header[f"Segment{number}_Color"].split()) * 255, color_of(number + 1), atol=0.1)


@pytest.mark.parametrize("name", ["a.seg.nrrd", "a.seg.dcm", "a.rtstruct.dcm"])
def test_odd_names_and_values_without_one(tmp_path, name):
    grid = read_grid(clinical.write_series(tmp_path / "ct", ARRAY, AXIAL)[0])
    write_labels(tmp_path / name, LABELS, grid, {"rein gauche é 肾: a=b": 2, "x" * 99: 3, "a\nb\udce9": 4})
    found = read_structures(tmp_path / name, grid).items
    assert [found[0].name, found[2].name, found[3].name] == ["rein gauche é 肾: a=b", "a b?", "label_300"]
    assert np.array_equal(found[3].mask(grid.shape), np.equal(LABELS, 300))


@pytest.mark.parametrize("array", [ARRAY, ARRAY.view(np.uint16), ARRAY / 7, ARRAY * np.int32(100)])
def test_a_derived_series(source, tmp_path, array):
    grid, target = read_grid(source), tmp_path / "out.dicom"
    write_volume(target, np.zeros((23, 38, 6)), grid)  # which is replaced
    write_volume(target, array, grid)
    datasets = [pydicom.dcmread(path) for path in sorted(target.iterdir())]
    step = 0 if array.itemsize == 2 else abs(array).max() / 60000
    assert abs(load(target)[0] - array.astype(float)).max() <= step
    assert np.allclose(
        indices_of([one.ImagePositionPatient for one in datasets], grid), np.outer(range(4), [0, 0, 1]), atol=1e-4
    )
    assert np.allclose(load(target)[1][:, :2], grid.affine[:, :2], atol=1e-5)
    assert len({one.SOPInstanceUID for one in datasets}) == 4 and datasets[0].ImageType[0] == "DERIVED"
    assert {one.SeriesInstanceUID for one in datasets} != {folder_uid(source)}


def folder_uid(source):
    return pydicom.dcmread(next(source.iterdir()) if source.is_dir() else source).SeriesInstanceUID


def test_a_series_replaces_no_folder_but_an_earlier_result(tmp_path):
    for path in clinical.write_series(tmp_path / "ct.dicom", ARRAY, AXIAL):
        path.rename(path.with_name(f"00{path.name}"))
    with pytest.raises(SettingError, match="not an empty folder"):
        write_volume(tmp_path / "ct.dicom", ARRAY * 0, read_grid(tmp_path / "ct.dicom"))
    assert np.array_equal(read_volume(tmp_path / "ct.dicom").array[0], ARRAY)


@pytest.mark.parametrize("label_map", [LABELS, LABELS * 0], ids=["labels", "empty"])
def test_a_seg(source, tmp_path, label_map):
    grid, path = read_grid(source), tmp_path / "a.seg.dcm"
    write_labels(path, label_map, grid, NAMES)
    dataset, found = pydicom.dcmread(path), np.zeros_like(label_map)
    names = {item.SegmentNumber: item.SegmentLabel for item in dataset.SegmentSequence}
    bits = np.unpackbits(np.frombuffer(dataset.PixelData, np.uint8), bitorder="little")
    for number, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        position = group.PlanePositionSequence[0].ImagePositionPatient
        assert np.allclose(position, position_of(source, group.DerivationImageSequence[0].SourceImageSequence[0]))
        value = NAMES[names[group.SegmentIdentificationSequence[0].ReferencedSegmentNumber]]
        frame = bits[number * 23 * 38 :][: 23 * 38].reshape(38, 23).T
        found[frame > 0, round(indices_of(position, grid)[0, 2])] = value
    assert np.array_equal(found, label_map) and list(names.values()) == list(NAMES)[1:]
    assert dataset.ReferencedSeriesSequence[0].SeriesInstanceUID == folder_uid(source)
    assert len(highdicom.seg.segread(path).get_source_image_uids()) == (1 if source.is_file() else 4)
    for item in read_structures(path, grid).items:
        assert np.array_equal(item.mask(grid.shape), label_map == NAMES[item.name])


@pytest.mark.parametrize("label_map", [LABELS, LABELS * 0], ids=["labels", "empty"])
def test_an_rtstruct(source, tmp_path, label_map):
    grid, path = read_grid(source), tmp_path / "a.rtstruct.dcm"
    write_labels(path, label_map, grid, NAMES)
    dataset, found = pydicom.dcmread(path), np.zeros_like(label_map)
    assert {item.ROIName: item.ROINumber for item in dataset.StructureSetROISequence} | {"background": 0} == NAMES
    for roi in dataset.ROIContourSequence:
        for contour in roi.get("ContourSequence", ()):
            points = indices_of(contour.ContourData, grid)
            level = indices_of(position_of(source, contour.ContourImageSequence[0]), grid)[0, 2]
            assert np.allclose(points[:, 2], level, atol=1e-4) and len(points) == contour.NumberOfContourPoints
            found[polygon2mask((23, 38), points[:, :2]), round(level)] ^= int(roi.ReferencedROINumber)
    assert np.array_equal(found, label_map)
    study = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    assert study.RTReferencedSeriesSequence[0].SeriesInstanceUID == folder_uid(source)
    assert sum(item.size for item in read_structures(path, grid).items) == np.count_nonzero(label_map)
