"""Alpha, color profiles and large images, through the inference bundle and `Predictor`."""

import logging

import numpy as np
import png
import pytest
import torch
from monai.transforms import LoadImage
from PIL import Image, ImageCms

from monai_ext.errors import DataError
from monai_ext.inference import Predictor
from monai_ext.inferers import TiledInferer, progress
from monai_ext.io.appearance import read_whole
from monai_ext.tasks.restoration import Plan, datasets, large
from monai_ext.utils.weights import save_weights
from tests.support import bundles
from tests.support.gpus import on_gpus
from tests.support.models import pixels, saved

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
STRIPS = {"iteration#above": 0, "tile_size": 16}


def plan(channels=3):
    return Plan(channels, [2, 2], "bicubic", 0, {}, False, [16, 16], "ResidualUpscaler", {"features": 4, "blocks": 1})


@pytest.fixture
def inputs(tmp_path):
    (folder := tmp_path / "in").mkdir()
    values = np.random.RandomState(0).randint(256, size=(37, 21, 4), dtype=np.uint8)
    (exif := Image.Exif())[274] = 6
    Image.fromarray(values).save(folder / "rgba.png", icc_profile=PROFILE)
    Image.fromarray(values[..., :2]).save(folder / "la.png")
    Image.fromarray(values[..., :3]).save(folder / "turned.jpg", exif=exif, icc_profile=PROFILE)
    Image.fromarray(values[..., :3]).convert("CMYK").save(folder / "inks.tif")
    Image.fromarray(values[..., 0] / np.float32(7)).save(folder / "floats.tif")
    png.from_array((values.astype(np.uint16) * 251).reshape(37, -1), "RGBA;16").save(folder / "deep.png")
    return folder


def planes(path):
    return np.concatenate([part for part in read_whole(path)[:2] if part is not None])


def lower_the_limit():
    datasets.MAX_VOXELS = 100


@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_and_profiles_are_kept_whole_or_in_strips(inputs, tmp_path, monkeypatch, channels):
    run = saved(plan(channels), tmp_path / "run")
    assert "inks.tif is CMYK" in bundles.run("restoration", "inference", inputs, run, tile_size=16).ok().log
    options = {**STRIPS, "model_dir": str(run / "models"), "setup": lower_the_limit, "num_workers": channels // 3}
    bundles.run("restoration", "inference", inputs, tmp_path / "strips", **options).ok()
    predictor, results = Predictor(run, "cpu", overrides={"tile_size": 16}), {}
    for path in inputs.iterdir():
        (written,) = (run / "predictions").glob(f"{path.stem}.*")
        results[path.stem] = result = predictor(path)
        with monkeypatch.context() as patch:
            patch.setattr(large, "LARGE_VALUES", 0)
            patch.setattr(datasets, "MAX_VOXELS", 100)
            assert np.array_equal(predictor(path), result)
        for file in (written, tmp_path / "strips" / "predictions" / written.name):
            assert np.array_equal(planes(file), result) and planes(file).dtype == planes(path).dtype
            with Image.open(file) as image:
                expected = PROFILE if path.stem in ("rgba", "turned") else None
                assert image.info.get("icc_profile") == result.meta.get("icc_profile") == expected
    counts = {name: len(result) for name, result in results.items()}
    assert counts == {"rgba": 4, "la": 2, "turned": 3, "inks": 3, "floats": 1, "deep": 4}
    assert results["turned"].shape == (3, 42, 74)
    alpha = torch.tensor(pixels(inputs / "rgba.png")[None, 3:]).float()
    expected = torch.nn.functional.interpolate(alpha, scale_factor=2, mode="bicubic").clamp(0, 255)
    np.testing.assert_allclose(results["rgba"][3], expected[0, 0], atol=0.501)
    assert np.array_equal(predictor(pixels(inputs / "rgba.png")), results["rgba"])
    assert np.array_equal(predictor(LoadImage(ensure_channel_first=True)(inputs / "la.png")).mT, results["la"])


def test_a_cutout_gets_no_dark_fringe(tmp_path):
    plan().save(tmp_path)
    save_weights(plan().build_network(), tmp_path / "model.pt")  # untrained, so it only interpolates
    cutout = np.zeros((4, 20, 20), np.uint8)
    cutout[:, 7:12, 6:13] = [[[200]], [[150]], [[100]], [[255]]]
    result = Predictor(tmp_path, "cpu")(cutout).numpy()
    assert np.unique(result[:3, result[3] > 0], axis=1).tolist() == [[200], [150], [100]]
    with pytest.raises(DataError, match="counts as alpha"):
        Predictor(tmp_path, "cpu")(cutout.astype(np.float32))


def test_other_postprocessing_needs_the_whole_result(inputs, tmp_path):
    steps = [{"_target_": "monai_ext.tasks.restoration.RestoreUnitsd"}, {"_target_": "Identityd", "keys": "pred"}]
    options = {**STRIPS, "postprocessing#transforms": steps, "setup": lower_the_limit}
    outcome = bundles.run("restoration", "inference", inputs / "la.png", saved(plan(), tmp_path), **options)
    assert outcome.codes == [1] and "use the bundle's own inferer and postprocessing" in outcome.log


def test_strips_come_as_their_tiles_are_done_and_progress_is_logged(monkeypatch, caplog):
    calls = []
    monkeypatch.setattr(progress, "_LOG_SECONDS", -1)
    inferer = TiledInferer([1, 1], tile_size=8, margin=0, multiple=1)
    strips = inferer.strips(torch.rand(1, 1, 80, 16), lambda tile: calls.append(0) or tile)
    with caplog.at_level(logging.INFO, progress.logger.name):
        assert next(strips).shape == (1, 1, 1, 16) and len(calls) <= 3
    assert "Tile 2 of 20" in caplog.text


@on_gpus(1)
def test_strips_on_a_gpu(gpus, inputs, tmp_path):
    run = saved(plan(), tmp_path)
    files = bundles.config_files("restoration", "inference")
    settings = {**STRIPS, "dataset_dir": str(inputs / "rgba.png"), "output_dir": str(run), "num_workers": 0}
    gpus.launch(1, bundles.run_files, files, None, settings).ok()
    expected = Predictor(run, "cpu")(inputs / "rgba.png").numpy()
    np.testing.assert_allclose(planes(run / "predictions" / "rgba.png"), expected.astype(int), atol=3)
