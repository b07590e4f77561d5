"""An exported config reads an input as its writer meant it, or refuses it."""

import nibabel
import numpy as np
import png
import pytest
import tifffile
from monai.bundle import ConfigParser
from monai.transforms import SaveImaged

from monai_ext.inference import Predictor, export, stock
from tests.support.clinical import write_series
from tests.support.models import run_stock, segmenter, write_scan

ARRAY = np.random.RandomState(0).randint(-1000, 3000, (6, 7, 5)).astype(np.int16)
AFFINE = np.array([[-0.5, 0, 0, 10], [0, -0.75, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
TILTED = AFFINE + np.outer([0, 0.5, 0, 0], [0, 0, 1, 0])


def loaded(path, suffixes=stock.VOLUME_SUFFIXES):
    """The first input as the steps that all bundles share give it."""
    steps = stock.load_image() if ".png" in suffixes else stock.load_volume()
    config = stock.inference_config(suffixes, {"preprocessing": stock.chain(*steps), "dataset_dir": str(path)})
    parser = ConfigParser(config)
    return parser.get_parsed_content("preprocessing")(parser.get_parsed_content("datalist")[0])["image"]


def assert_holds(image, array, affine):
    expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(array, affine))
    assert np.array_equal(image[0], expected.dataobj)
    assert np.allclose(image.affine, expected.affine, atol=1e-4)


@pytest.mark.parametrize("affine", [AFFINE, TILTED])
def test_a_nifti_file_lies_at_its_sform_whatever_its_pixdim(affine, tmp_path):
    image = nibabel.Nifti1Image(ARRAY, None)
    image.header.set_sform(affine, 1)
    image.to_filename(tmp_path / "a.nii")
    assert_holds(loaded(tmp_path), ARRAY, affine)


@pytest.mark.parametrize(
    ("affine", "tags"),
    [
        (AFFINE[[2, 0, 1, 3]], {}),
        (TILTED, {"InstanceNumber": lambda level: 9 - level}),
        (AFFINE, {"RescaleSlope": 1, "RescaleIntercept": 0, "InstanceNumber": lambda level: 2 * level}),
    ],
)
def test_a_series_lies_where_it_was_written(affine, tags, tmp_path):
    write_series(tmp_path, ARRAY, affine, **tags)
    assert_holds(loaded(tmp_path), ARRAY, affine)


@pytest.mark.parametrize(
    ("tags", "fault"),
    [
        ({"InstanceNumber": lambda level: [1, 3, 2, 4, 5][level]}, "not evenly spaced"),
        ({"ImagePositionPatient": lambda level: [0, 0, [0, 2, 4, 8, 10][level]]}, "not evenly spaced"),
        ({"InstanceNumber": 1}, "repeats an instance number"),
        ({"InstanceNumber": None}, "without an instance number"),
        ({"SeriesInstanceUID": lambda level: f"1.2.{level // 3}"}, "several series"),
        ({"PixelSpacing": lambda level: [1 + level, 1]}, "several orientations or pixel sizes"),
        ({"PhotometricInterpretation": "MONOCHROME1"}, "inverted"),
    ],
)
def test_a_series_that_monai_would_misread_is_refused(tags, fault, tmp_path):
    write_series(tmp_path, ARRAY, AFFINE, **tags)
    with pytest.raises(SystemExit, match=fault):
        loaded(tmp_path)


def test_the_saver_needs_no_dataset_dir():
    """MONAI Label and Deploy give none, and build the whole postprocessing."""
    parser = ConfigParser(
        stock.inference_config(stock.VOLUME_SUFFIXES, {"saver": stock.save(".nii.gz"), "preprocessing": []})
    )
    assert isinstance(parser.get_parsed_content("saver"), SaveImaged)
    with pytest.raises(SystemExit, match="Add --dataset_dir"):
        parser.get_parsed_content("datalist")


def test_16_bit_color_is_refused(tmp_path):
    levels = np.arange(36, dtype=np.uint16).reshape(3, 4, 3) * 100
    png.from_array(levels.reshape(3, -1), "RGB;16").save(tmp_path / "color.png")
    png.from_array(levels[..., :2].reshape(3, -1), "LA;16").save(tmp_path / "alpha.png")
    tifffile.imwrite(tmp_path / "color.tif", levels, photometric="rgb", compression="zlib")
    tifffile.imwrite(tmp_path / "planes.tif", levels.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    for path in tmp_path.iterdir():
        with pytest.raises(SystemExit, match=f"{path.name} has 16-bit color"):
            loaded(path, stock.IMAGE_SUFFIXES)


def test_each_series_gets_a_result_under_its_own_name(tmp_path):
    scan = nibabel.load(write_scan(tmp_path / "a.nii"))
    series = tmp_path / "scans" / "1.2.3"
    write_series(series, scan.get_fdata().astype(np.int16), scan.affine, InstanceNumber=lambda level: 99 - level)
    run = segmenter(tmp_path / "run")
    folder = export(run, tmp_path / "export", check=series, device="cpu")
    ours = Predictor(run, "cpu")(series)
    file = nibabel.load(run_stock(folder, series) / "1.2.3_pred.nii.gz")
    assert ours.any() and np.array_equal(file.dataobj, ours[0])
    assert np.allclose(file.affine, ours.affine, atol=1e-4)
    assert "monai-ext predict . DATA OUT --output_format seg" in (folder / "docs" / "README.md").read_text()
