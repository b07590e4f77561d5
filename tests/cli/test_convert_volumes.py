import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cli import main
from tests.support import clinical
from tests.support.clinical import assert_same, load
from tests.support.processes import environment

ARRAY = np.random.RandomState(0).randint(0, 3, (7, 6, 5)).astype(np.uint8)
AFFINE = np.array([[0, -2, 0, 5], [0, 0, 3, 6], [1, 0, 0, 7], [0, 0, 0, 1.0]])
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["SimpleITK", "pydicom", "highdicom", "gdcm", "jpeg_ls"]))
from monai_ext.cli import main
for line in sys.argv[1:]:
    print(main(["convert", *line.split()]), file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clinical.write_series("ct", ARRAY, AFFINE)
    clinical.write_seg("seg.dcm", "ct", ARRAY, AFFINE, {"../Liver": 1, "../liver": 2})
    clinical.write_nrrd("a.nrrd", ARRAY, AFFINE)
    (tmp_path / "masks").mkdir()
    for name, array in {"a": ARRAY, "masks/liver": np.uint8(ARRAY > 0), "masks/tumor": np.uint8(ARRAY > 1)}.items():
        nib.save(nib.Nifti1Image(array, AFFINE), f"{name}.nii.gz")


def convert(line):
    return main(["convert", *line.split()])


@pytest.mark.parametrize("source", ["ct", "ct/0003.dcm", "a.nrrd"])
@pytest.mark.parametrize("target", ["b.nii.gz", "new/b.nrrd", "b.mha"])
def test_images(source, target):
    assert convert(f"{source} {target}") == 0
    assert_same(load(target), (ARRAY, AFFINE))


@pytest.mark.parametrize("middle", ["b.seg.nrrd", "b.seg.dcm", "b.rtstruct.dcm", "B.SEG.DCM"])
def test_masks_keep_their_names_through_each_format(capsys, middle):
    assert convert(f"masks {middle} --reference ct") == 0 and not capsys.readouterr().err
    assert convert(f"{middle} out --reference a.nii.gz") == 0
    assert_same(load("out/liver.nii.gz"), (ARRAY > 0, AFFINE))
    assert_same(load("out/tumor.nii.gz"), (ARRAY == 2, AFFINE))


def test_a_label_map_keeps_the_smaller_structure(capsys):
    assert convert("masks b.nii.gz --reference ct") == 0 and "tumor over liver" in capsys.readouterr().err
    assert_same(load("b.nii.gz"), (ARRAY, AFFINE))


def test_names_in_a_file_stay_within_the_target(tmp_path):
    assert convert("seg.dcm out --reference ct") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"_._Liver_1.nii.gz", "_._liver_2.nii.gz"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ct a.nrrd", "a.nrrd exists"),
        ("ct out", "OUT.nii.gz"),
        ("a.nii.gz out", "--reference"),
        ("seg.dcm out", "Add --reference"),
        ("seg.dcm b.nii.gz", "Add --reference"),
        ("masks b.nii.gz", "Add --reference"),
        ("seg.dcm masks --reference ct", "not an empty folder"),
        ("seg.dcm out --reference seg.dcm", "holds labels"),
        ("a.nrrd b.dicom", "needs a DICOM series"),
        ("a.nrrd b.seg.dcm --reference a.nrrd", "needs a DICOM series"),
        ("ct b.dcm", ".dicom"),
        ("ct b.seg.dcm", "--reference"),
        ("ct b.rtstruct.dcm", "--reference"),
        ("seg.dcm out --reference masks", "no DICOM files"),
    ],
)
def test_refusals_say_what_to_do_and_write_nothing(tmp_path, capsys, line, message):
    before = set(tmp_path.rglob("*"))
    assert convert(line) == 1 and message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_nifti_and_tiff_need_no_extra_and_the_rest_says_which():
    lines = {
        **dict.fromkeys(["a.nii.gz b.tif", "b.tif b.nii", "masks c.nii --reference a.nii.gz"], "0"),
        **dict.fromkeys(["a.nrrd d.nii", "a.nii.gz d.mha"], 'pip install "monai_ext[itk]"\n1'),
        **dict.fromkeys(["ct d.nii", "ct d", "seg.dcm d --reference a.nii.gz"], 'pip install "monai_ext[dicom]"\n1'),
    }
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *lines]
    log = subprocess.run(command, env=environment(), capture_output=True, text=True).stderr
    for expected in lines.values():
        _, found, rest = log.partition(f"{expected}\n")
        assert found, log
        log = rest
