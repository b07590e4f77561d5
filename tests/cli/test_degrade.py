import json

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext import transforms
from monai_ext.cli import main
from monai_ext.io.raster import read_raster, write_raster
from tests.support.images import make_image


@pytest.fixture
def folder(phantoms):
    write_raster(phantoms / "images" / "Côte 1", make_image() * 255, torch.uint8)
    write_raster(phantoms / "images" / "deep", make_image(1) * 4000, torch.uint16)
    (phantoms / "images" / "._deep.png").write_text("a side file")
    return phantoms / "images"


def test_copies_can_be_made_again_from_their_parameters(folder, tmp_path):
    assert main(["degrade", str(folder), str(tmp_path / "out"), "--scale", "2", "--kind", "real-esrgan"]) == 1
    assert main(["degrade", str(folder), str(tmp_path / "out")]) == 1  # will not overwrite
    assert main(["degrade", str(folder), str(tmp_path / "out"), "--overwrite"]) == 0
    for name in ("Côte 1", "deep"):
        record, clean = (
            json.loads((tmp_path / "out" / f"{name}.json").read_text()),
            read_raster(folder / f"{name}.png"),
        )
        transform = getattr(transforms, record["transform"])("image", value_range=record["value_range"])
        written = read_raster(tmp_path / "out" / f"{name}.png")
        assert written.dtype == clean.dtype and written.shape[1:] == (12, 16)
        assert torch.equal(transform.apply({"image": clean}, record["params"])["image"].round(), written.float())
    source, copy = nib.load(folder / "phantom_002.nii"), nib.load(tmp_path / "out" / "phantom_002.nii.gz")
    assert np.array_equal(source.affine, copy.affine) and 1 < (source.get_fdata() - copy.get_fdata()).std() < 100
    assert json.loads((tmp_path / "out" / "phantom_002.json").read_text())["transform"] == "RandCTDegradationd"


@pytest.mark.parametrize("options", [["deep.png"], ["phantom_000.nii", "--kind", "mri", "--effect", "motion"]])
def test_a_sheet(folder, tmp_path, options):
    assert main(["degrade", str(folder / options[0]), str(tmp_path / "s.png"), "--sheet", *options[1:]]) == 0
    width, height = Image.open(tmp_path / "s.png").size
    assert width > 900 and (height < 300) == ("--effect" in options)


def test_an_option_that_suits_only_some_files_spares_the_rest(folder, tmp_path, capsys):
    assert main(["degrade", str(folder), str(tmp_path / "out"), "--effect", "thick_slices"]) == 1
    assert "deep.png is left out" in capsys.readouterr().err and len(list(tmp_path.glob("out/*.nii.gz"))) == 6
    assert main(["degrade", str(folder / "deep.png"), str(tmp_path / "copy.png")]) == 1


def test_inputs_are_never_overwritten(folder, capsys):
    assert main(["degrade", str(folder), str(folder), "--overwrite"]) == 1
    assert "holds the inputs" in capsys.readouterr().err
