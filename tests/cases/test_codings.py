"""Masks in color, with soft edges, or with both 1 and 255, as training and `score` read them."""

import json
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigParser
from PIL import Image
from scipy import ndimage

from monai_ext.cases.colors import split_colors
from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.scans.coded_cases import assign_codings
from monai_ext.cases.scans.naming import assign_values
from monai_ext.cases.scans.reading import read_label
from monai_ext.datasets.masks import read_mask
from monai_ext.errors import DataError, SettingError
from monai_ext.io.label_files import read_structures
from monai_ext.io.planes import grid_of
from monai_ext.io.soft_edges import levels_of
from monai_ext.labels import LabelTable
from tests.support.results import command, record

BOTH = np.zeros((40, 48), np.uint8)
BOTH[4:14, 5:20] = 1
BOTH[20:34, 22:40] = 2
MAPS = [BOTH, BOTH * (BOTH == 2), 0 * BOTH]
COLORS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)
RADIUS = np.hypot(*(np.indices(BOTH.shape) - 19.3))
DISC = (RADIUS < 11.5).astype(np.uint8)
SOFT = np.rint(255 * np.clip(12 - RADIUS, 0, 1)).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (*BOTH.shape, 3), np.uint8)


def save(folder, masks):
    folder.mkdir(parents=True, exist_ok=True)
    for number, mask in enumerate(masks):
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(folder / f"c{number}.png")


def with_palette(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(colors.tobytes())
    return image


def resized(array, method=Image.Resampling.BILINEAR):
    return np.array(Image.fromarray(array).resize((61, 53), method).resize(array.shape[1::-1], method))


@pytest.fixture
def read(tmp_path):
    def run(masks, labels=None, model=None):
        save(tmp_path / "images", [NOISE + number for number in range(len(masks))])
        save(tmp_path / "labels", masks)
        table = read_labeled(tmp_path, labels)
        assign_codings(table, model, tmp_path / "cache")
        if table.problems:
            raise DataError(table.problems[0].text)
        return table, [read_label(case, grid_of(case.images[0])).array[0, ..., 0].T for case in table.cases]

    return run


@pytest.mark.parametrize(
    "masks",
    [
        [COLORS[own] for own in MAPS],
        [np.where(own[..., None], COLORS[own], 255).astype(np.uint8) for own in MAPS],
        [np.dstack([np.where(own[..., None], COLORS[own], NOISE), 100 * own.clip(0, 1)]) for own in MAPS[:2]],
        [COLORS[BOTH], with_palette(MAPS[1] // 2, COLORS[[0, 2]]), MAPS[2]],
    ],
    ids=["on black", "on white", "on transparent", "optimized"],
)
def test_a_color_is_one_label_in_every_case(read, masks):
    for _ in ("read", "cached"):
        table, maps = read(masks)
        assert table.labels.as_dict() == {"background": 0, "color_008000": 1, "color_800000": 2}
        assert np.array_equal(maps, MAPS[: len(masks)])


@pytest.mark.parametrize(
    "labels",
    [
        {"tumor": "#800000", "stroma": "#008000"},
        ConfigParser({"labels": {"tumor": "#800000", "stroma": "#008000"}}).get_parsed_content("labels"),
        {"Background": [0, 0, 0], "tumor": [128, 0, 0], "stroma": [[0, 128, 0], [1, 2, 3]]},
        {"#800000": "tumor", "#008000": "stroma"},
        {"#800000": 1, "color_008000": 2},
        {"tumor": "#800000", "ignore": "#008000"},
    ],
)
def test_labels_name_colors(read, labels):
    assert np.array_equal(read([COLORS[BOTH]], labels)[1][0], np.array([0, 2, 1])[BOTH])


def test_regions_are_no_colors_and_a_color_has_one_name():
    regions = {"whole": [1, 2, 100], "core": [2]}
    assert split_colors(regions) == (regions, {})
    for labels in ({"a": "#800000", "b": "#800000"}, {"a": "#800000", "b": 2}):
        with pytest.raises(SettingError):
            split_colors(labels)


def test_check_counts_the_cases_of_each_color(tmp_path, read, capsys):
    read([COLORS[own] for own in MAPS])
    assert command("check", tmp_path) == 0
    assert ["color_800000", "2", "2"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]


def test_joined_data_sets_have_their_own_colors(tmp_path):
    for shift, name in enumerate(("kidney", "liver")):
        save(tmp_path / name / "images", [NOISE + shift])
        save(tmp_path / name / "labels", [COLORS[2 * DISC]])
        (tmp_path / name / "dataset.json").write_text(json.dumps({"labels": {name: "#800000"}}))
    table = read_labeled(tmp_path)
    assert assign_codings(table) == {}
    assign_values(table)
    assert [read_label(case, grid_of(case.images[0])).array.max() for case in table.cases] == [1, 2]


def test_a_model_keeps_its_colors(read):
    model = SimpleNamespace(table=LabelTable({"a": 1, "b": 2}), colors={"#008000": "a", "#800000": "b"})
    assert np.array_equal(read([COLORS[MAPS[1]]], model=model)[1], MAPS[1:2])
    with pytest.raises(DataError, match="no label's: #0000c8"):
        read([np.array([(0, 0, 0), (0, 0, 200), (128, 0, 0)], np.uint8)[BOTH]], model=model)


@pytest.mark.parametrize(
    ("masks", "labels", "text"),
    [
        ([COLORS[BOTH], NOISE], None, r"c1\.png has .* colors, as a photograph"),
        ([resized(COLORS[BOTH])], None, "blended edges"),
        ([COLORS[BOTH] + 9], None, "which is the background"),
        ([COLORS[BOTH], BOTH], None, r"c1\.png has numbers"),
        ([COLORS[BOTH]], {"a": 1, "b": 2}, "Give each its color"),
        ([resized(BOTH * 127 + BOTH // 2)], None, "soft edges"),
        ([SOFT, 100 * DISC], None, "soft edges"),
    ],
)
def test_masks_that_do_not_say_what_is_meant_are_refused(read, masks, labels, text):
    with pytest.raises(DataError, match=text):
        read(masks, labels)


@pytest.mark.parametrize(
    "soft",
    [
        SOFT,
        SOFT // 64 * 85,
        resized(255 * DISC),
        resized(255 * DISC, Image.Resampling.LANCZOS),
        ndimage.gaussian_filter(255 * DISC, 2.5),
        ndimage.gaussian_filter(255 * BOTH.clip(0, 1), 1),
    ],
)
def test_soft_edges_end_at_half_of_white(read, soft):
    masks = [soft, np.dstack([soft] * 3), np.dstack([0 * NOISE, soft]), soft.astype(np.uint16) * 257]
    assert np.array_equal(read([*masks, DISC, 0 * DISC])[1], [*[soft > 127] * 4, DISC, 0 * DISC])


@pytest.mark.parametrize(
    ("masks", "labels", "expected"),
    [
        ([DISC, 255 * DISC], None, [DISC, DISC]),
        ([DISC, 255 * DISC], {"cell": 255}, [255 * DISC] * 2),
        ([255 * DISC, SOFT], {"cell": 3}, [3 * DISC, 3 * (SOFT > 127)]),
        ([COLORS[2 * DISC]], {"cell": 3}, [3 * DISC]),
        ([with_palette(BOTH, COLORS[::-1].copy())], None, [BOTH]),
        ([255 * DISC], None, None),
        ([DISC, 255 * DISC], {"a": 1, "b": 255}, None),
        ([DISC, 255 * DISC], {"a": 1, "ignore": 255}, None),
        ([DISC, 255 * DISC, np.array([0, 1, 255], np.uint8)[BOTH]], None, None),
        ([DISC, np.full_like(DISC, 255)], None, None),
        ([SOFT], {f"level_{value}": value for value in range(1, 256)}, None),
    ],
)
def test_values_are_joined_only_in_masks_of_one_label(read, masks, labels, expected):
    assert np.array_equal(read(masks, labels)[1], expected or masks)


@pytest.mark.parametrize("side", [1, 2, 3, 6])
def test_many_true_labels_are_no_soft_edges(tmp_path, side):
    rising = np.arange(1, 256, dtype=np.uint8)
    shuffled = np.random.default_rng(0).permutation(rising)
    for tiles in (rising.reshape(15, 17), shuffled.reshape(15, 17), np.tile(rising, (20, 1))):
        label_map = np.pad(np.kron(tiles, np.ones((side, side), np.uint8)), 8)
        assert not levels_of(label_map).is_blended
        assert not levels_of(np.pad(label_map, (0, 9), constant_values=255)).is_soft
    if side > 3:
        label_map = np.kron(rising.reshape(15, 17), np.ones((side, side), np.uint8))
        save(tmp_path, [label_map])
        assert read_mask(tmp_path / "c0.png").all()


@pytest.mark.parametrize(("white", "dtype"), [(255, np.uint8), (1, np.float32)])
def test_soft_edges_in_a_folder_of_masks(tmp_path, white, dtype):
    soft = ndimage.gaussian_filter(np.pad(np.full((12, 12, 12), white, float), 6), 1).astype(dtype)
    nib.save(nib.Nifti1Image(soft, np.eye(4)), tmp_path / "liver.nii")
    (liver,), _ = read_structures(tmp_path, grid_of(tmp_path / "liver.nii"))
    assert np.array_equal(liver.mask(soft.shape), soft > white / 2)


@pytest.fixture
def score(tmp_path):
    def run(predictions, truths, *flags):
        save(tmp_path / "predictions", predictions)
        save(tmp_path / "truth", truths)
        folders = [tmp_path / "predictions", tmp_path / "truth", "--output", tmp_path / "out"]
        if command("score", *folders, "--no-report", *flags):
            return None
        scores = record(tmp_path / "out" / "metrics.json")
        return {key.removeprefix("dice_"): value for key, value in scores.items() if key.startswith("dice_")}

    return run


def test_predictions_are_scored_against_colors(tmp_path, score):
    truths = [COLORS[own] for own in MAPS]
    swapped = [np.array([0, 2, 1], np.uint8)[own] for own in MAPS]
    perfect = {"color_008000": 1, "color_800000": 1}
    for predictions in (truths, MAPS, [with_palette(own, COLORS[[0, 2, 1]]) for own in swapped]):
        assert score(predictions, truths) == perfect
    assert score(swapped, truths) is None
    assert score(swapped, truths, "--labels", {"a": "#800000", "b": "#008000"}) == {"a": 1, "b": 1}
    assert score(swapped, truths, "--threshold", 0) == {"foreground": 1}
    (tmp_path / "models").mkdir()
    plan = {"labels": {"a": 1, "b": 2}, "colors": {"#800000": "a", "#008000": "b"}}
    (tmp_path / "models" / "plan.json").write_text(json.dumps(plan))
    assert score(swapped, truths) == {"a": 1, "b": 1}
    assert score(swapped, truths, "--labels", {"y": "#008000", "x": "#800000"}) == {"x": 1, "y": 1}


def test_predictions_are_scored_against_white_masks(score):
    blurred = ndimage.gaussian_filter(255 * DISC, 2)
    hard = (blurred > 127).astype(np.uint8)
    assert score([hard, 255 * hard], [blurred, blurred]) == {"label_1": 1}
    assert score([DISC, DISC], [255 * DISC, DISC]) == {"label_1": 1}
    assert score([hard, hard], [blurred, hard], "--labels", {"cell": 1}) == {"cell": 1}
