"""Which labels each case has drawn, under which names, and where they overlap."""

import ast
import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.scans.drawn import annotated_labels
from monai_ext.cases.scans.naming import assign_values
from monai_ext.cases.splits import seeded_split
from monai_ext.cli import main
from monai_ext.errors import DataError, SettingError
from monai_ext.io.structures import name_key
from monai_ext.labels import LabelTable
from monai_ext.regions import bit_of
from monai_ext.tasks.segmentation import TASK, device_transforms, make_augmentation
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.workflow.run import trial_run
from tests.support.data_sets import opened, save, texture

SHAPE = (24, 12, 12)


def box(first, end, inner=3):
    mask = np.zeros(SHAPE, np.uint8)
    mask[first:end, inner:-inner, inner:-inner] = 1
    return mask


LEFT, RIGHT, EMPTY = box(2, 8), box(16, 22), box(0, 0)


def write_masks(root, cases):
    for number, masks in enumerate(cases):
        save(root / f"c{number}" / "ct.nii", texture(number, SHAPE))
        for name, mask in masks.items():
            save(root / f"c{number}" / "masks" / f"{name}.nii", mask)
    return root


def write_maps(root, maps, labels, **description):
    for number, label_map in enumerate(maps):
        save(root / "imagesTr" / f"c{number}.nii", texture((root.name, number), SHAPE))
        save(root / "labelsTr" / f"c{number}.nii", label_map)
    (root / "dataset.json").write_text(json.dumps({"labels": labels, **description}))
    return root


def prepared(data, **settings):
    """The plan, and by name the training item of each case."""
    with trial_run("segmentation", {"dataset_dir": data, "device": "cpu", "fold": "all", **settings}) as run:
        plan = TASK.make_plan(run.cases)
        items = [{key: np.array(value) for key, value in item.items()} for item in PreprocessedCases(run, plan, True)]
    return plan, {str(item["name"]): item for item in items}


def unknown(plan, items):
    flags = {name: item.get("unknown", ()) for name, item in items.items()}
    return {
        name: [label for label, flag in zip(plan.outputs, own, strict=False) if flag] for name, own in flags.items()
    }


@pytest.fixture
def partly(tmp_path):
    both = {"liver": LEFT, "spleen": RIGHT}
    return write_masks(tmp_path, [both, both, {"liver": LEFT}, {"spleen": RIGHT}, {"liver": LEFT, "spleen": EMPTY}])


def test_a_missing_mask_stops_the_run_and_an_empty_one_does_not(partly):
    with pytest.raises(DataError, match=r"spleen: c2\n +liver: c3\n.*--missing_structures unknown"):
        prepared(partly, skip_bad_cases=True)
    with pytest.raises(DataError, match=r"cases:\n +spleen: c2\n +If"):
        prepared(partly, missing_structures={"Liver": "absent"})
    with pytest.raises(SettingError, match="names lever"):
        prepared(partly, missing_structures={"lever": "absent"})
    assert prepared(partly, missing_structures="absent")[0].partly_drawn == []
    found = unknown(*prepared(partly, missing_structures={"liver": "absent", "spleen": "unknown"}))
    assert found == {"c0": [], "c1": [], "c2": ["spleen"], "c3": [], "c4": []}


def test_a_label_that_no_training_case_has_drawn_is_refused(partly):
    with pytest.raises(DataError, match="has heart drawn"):
        prepared(partly, missing_structures="absent", labels={"liver": 1, "heart": 2})
    (partly / "split.json").write_text(json.dumps({"train": ["c2"], "val": ["c3"]}))
    with pytest.raises(DataError, match=r"No training case .* has spleen drawn"):
        prepared(partly, missing_structures="unknown", fold=None)


def test_annotated_says_it_for_label_maps(tmp_path):
    data = write_maps(tmp_path, [LEFT + 5 * RIGHT] * 5, {"liver": 1, "big spleen": 5})
    with pytest.raises(SettingError, match="under annotated"):
        prepared(data, missing_structures="unknown")
    cells = ["Liver", "5", "liver;big_spleen", "", "none"]
    rows = [f"imagesTr/c{n}.nii,labelsTr/c{n}.nii,{cell},dataset.json" for n, cell in enumerate(cells)]
    (data / "cases.csv").write_text("\n".join(["image,label,Annotated,dataset_json", *rows]))
    assert main(["check", str(data / "cases.csv"), "--table", str(tmp_path / "again" / "table.csv")]) == 0
    for source in (data / "cases.csv", data, tmp_path / "again" / "table.csv"):
        plan, items = prepared(source)
        assert list(unknown(plan, items).values()) == [["big spleen"], ["liver"], [], [], ["liver", "big spleen"]]
        assert [len(item["foreground"]) for item in items.values()] == [1, 1, 2, 2, 0]
        assert np.array_equal(items["c1"]["label"][0], 2 * RIGHT)
    (data / "cases.csv").write_text((data / "cases.csv").read_text().replace(",Liver,", ",lever,"))
    with pytest.raises(DataError, match="c0: Its annotated has 'lever'"):
        prepared(data / "cases.csv")


@given(st.sets(st.sampled_from(["liver", "spinal cord", "T1"])), st.sampled_from([";", ", ", " | ", "; "]), st.data())
def test_a_cell_of_annotated_is_read_however_it_is_typed(chosen, separator, data):
    values = {1: "liver", 7: "spinal cord", 9: "T1"}
    forms = {name: [name, name.upper(), str(value), f"{value}.0", repr(name)] for value, name in values.items()}
    cell = separator.join(data.draw(st.sampled_from(forms[name])) for name in sorted(chosen))
    cell = data.draw(st.sampled_from(["{}", "[{}]", " {};"])).format(cell)
    assert annotated_labels(cell, {name_key(name): name for name in values.values()}, values) == chosen


def test_data_sets_are_joined_by_name(tmp_path):
    tests = {"test": [{"image": "imagesTr/c2.nii", "label": "labelsTr/c2.nii"}]}
    write_maps(tmp_path / "data" / "a", [LEFT + 2 * box(10, 12)] * 3, {"liver": 1, "cyst": 2}, **tests)
    write_maps(
        tmp_path / "data" / "b",
        [RIGHT + 7 * box(10, 12) + 9 * box(0, 1)] * 3,
        {"1": "kidney", "7": "Cyst", "9": "ignore"},
    )
    assert main(["check", str(tmp_path / "data"), "--table", str(tmp_path / "table.csv")]) == 0
    for source in (tmp_path / "data", tmp_path / "table.csv"):
        plan, items = prepared(source)
        assert plan.labels == {"background": 0, "cyst": 1, "kidney": 2, "liver": 3}
        assert sorted(unknown(plan, items).values()) == [["kidney"]] * 2 + [["liver"]] * 3
        assert np.array_equal(items["c0_a"]["label"][0], 3 * LEFT + box(10, 12))
        assert np.array_equal(items["c0_b"]["label"][0], 2 * RIGHT + box(10, 12) + 4 * box(0, 1))
        assert plan.flip_axes == []  # no case has both organs, and they keep to their sides
    plan, items = prepared(tmp_path / "data", labels={"organ": 4, "liver": 4, "kidney": 4})
    assert not plan.partly_drawn and np.array_equal(items["c0_a"]["label"][0], LEFT)


def test_check_prints_the_entry_that_joins_spellings_and_joins_none(tmp_path, capsys):
    names = [("Parotid_L", "Parotid_R"), ("Lt Parotid", "Rt Parotid"), ("Parotid_L", "parotid right")] * 2
    data = write_masks(tmp_path, [{left: LEFT, right: RIGHT, "it's $x": box(10, 12)} for left, right in names])
    assert main(["check", str(data), "--missing_structures", "unknown"]) == 1
    out = capsys.readouterr().out
    assert re.search(r"(?m)^Parotid_L +4  Parotid_L$", out) and re.search(r"(?m)^Lt Parotid +2  Lt Parotid$", out)
    flag = shlex.split(re.search("--labels .*", out.partition("To join")[2])[0])
    assert main(["check", str(data), *flag]) == 0
    plan, _ = prepared(data, labels=ast.literal_eval(flag[1]))
    groups = {frozenset(name for name, own in plan.table.spellings.items() if own == value) for value in (1, 2, 3)}
    assert groups == set(map(frozenset, [*zip(*names, strict=True), ["it's $x"]])) and "Parotid_L" in plan.labels
    with pytest.raises(DataError, match="'Parotid_L': 1, 'Lt Parotid': 1"):
        prepared(data, labels={"Parotid_L": 1}, missing_structures="absent")


def test_a_flip_exchanges_what_is_unknown_with_the_labels(tmp_path):
    both = {"left": LEFT, "right": RIGHT}
    plan, items = prepared(write_masks(tmp_path, [{"left": LEFT}, *[both] * 4]), missing_structures="unknown")
    assert plan.swapped_labels == [["left", "right"]]
    augment, channels = device_transforms(plan, make_augmentation(plan, {"rotation": 0, "zoom": 0}), None)
    augment.size = np.array(SHAPE)
    batch = augment.batch({key: np.stack([items["c0"][key]] * 8) for key in ("image", "label", "unknown")}, range(8))
    seen = set()
    for target in channels(batch)["label"].numpy():
        drawn, other, mask = (1, 2, LEFT) if target[1].max() == 1 else (2, 1, RIGHT)
        assert np.array_equal(target[drawn], mask) and (target[other] == -1).all()
        seen.add(drawn)
    assert seen == {1, 2}


def test_a_few_shared_voxels_keep_the_softmax(tmp_path):
    touching = box(8, 14)
    touching[7, 3:9, 3] = 1
    plan, _ = prepared(write_masks(tmp_path / "border", [{"a": LEFT, "b": touching}] * 5))
    assert not plan.regions
    data = write_masks(tmp_path / "real", [{"a": LEFT, "b": box(8, 14)}] * 4 + [{"a": LEFT, "b": box(6, 14)}])
    assert prepared(data)[0].keeps_overlaps and not prepared(data, keep_overlaps=False)[0].regions


def test_any_number_of_structures_is_trained_as_drawn(tmp_path):
    masks = {f"s{number:02}": box(number % 12, 24 - number // 12, 1 + number % 4) for number in range(27)}
    masks["twin"] = masks["s00"]
    plan, items = prepared(
        write_masks(tmp_path, [masks] * 5), spacing=1, labels={name: 3 + 2 * n for n, name in enumerate(masks)}
    )
    assert plan.labels["twin"] == 57 and len(items["c0"]["foreground"]) == 28
    for number, mask in enumerate(masks.values()):
        assert np.array_equal(bit_of(items["c0"]["label"], number), mask)


def test_each_joined_data_set_needs_its_names_and_keeps_its_lists(tmp_path):
    write_maps(tmp_path / "a", [LEFT] * 6, {"liver": 1, "spleen": 2})
    write_maps(tmp_path / "b", [RIGHT] * 15, {"kidney": 1})
    rows = ["image,label,split,annotated", "imagesTr/c0.nii,labelsTr/c0.nii,test,yes"]
    (tmp_path / "a" / "list.csv").write_text("\n".join([*rows, "imagesTr/c1.nii,labelsTr/c1.nii,,spleen;2;liver"]))
    labels = {"liver": 1, "kidney": 2}
    table = opened("segmentation", tmp_path, tmp_path / "out", labels=labels).table
    assert table.test == ["c0_a"]
    folds = seeded_split(table, 0, 0).folds
    assert sorted(fold for name, fold in folds.items() if name.endswith("_a")) == [0, 1, 2, 3, 4]
    with pytest.raises(DataError, match=r"dataset\.json has none of the labels"):
        prepared(tmp_path, labels={"liver": 1})
    (tmp_path / "b" / "dataset.json").unlink()
    with pytest.raises(DataError, match=r"no dataset\.json names its values"):
        prepared(tmp_path, labels=labels)


def test_values_that_may_mean_other_labels_stop_the_run(tmp_path):
    data = write_maps(tmp_path, [LEFT + 2 * RIGHT] * 4 + [RIGHT], {"liver": 1, "kidney": 2})
    with pytest.raises(DataError, match="gives kidney, liver other values"):
        prepared(data, labels={"kidney": 1, "liver": 2})
    (data / "list.csv").write_text("image,label,annotated\nimagesTr/c4.nii,labelsTr/c4.nii,kidney")
    with pytest.raises(DataError, match=r"c4\.nii has only the value\(s\) 1"):
        prepared(data)


def test_a_description_beside_a_test_folder_joins_nothing(tmp_path):
    write_maps(tmp_path / "train", [LEFT] * 5, {"liver": 1})
    (write_maps(tmp_path / "test", [LEFT], {}) / "dataset.json").unlink()
    assert list(prepared(tmp_path)[0].labels) == ["background", "label_1"]


def test_a_label_lacks_the_parts_that_other_cases_have(tmp_path):
    both = {"Lung_L": LEFT, "Lung_R": RIGHT}
    data = write_masks(tmp_path, [both, {"Lt Lung": LEFT}, {"Lungs": LEFT + RIGHT}, both | {"Lt Lung": LEFT}, both])
    labels = dict.fromkeys(["Lungs", "Lung_L", "Lung_R", "Lt Lung"], 1)
    with pytest.raises(DataError, match="Lungs: c1\n"):
        prepared(data, labels=labels)
    plan, items = prepared(data, labels=labels, missing_structures="unknown")
    assert [name for name, own in unknown(plan, items).items() if own] == ["c1"]


def test_a_case_with_two_names_for_one_structure_takes_nothing_from_the_others(tmp_path):
    lungs = {"Lungs": LEFT + RIGHT}
    cases = [lungs | {"Lung_L": LEFT, "Lung_R": RIGHT}, lungs, lungs | {"Pulmo": LEFT + RIGHT}, {"Pulmo": LEFT + RIGHT}]
    data = write_masks(tmp_path, [*cases, {"Lung_L": LEFT}])
    labels = dict.fromkeys(["Lungs", "Lung_L", "Lung_R", "Pulmo"], 1)
    plan, items = prepared(data, labels=labels, missing_structures="unknown")
    assert [name for name, own in unknown(plan, items).items() if own] == ["c4"]


def test_a_hyphen_may_be_a_minus(tmp_path):
    data = write_masks(tmp_path, [{"Lung-GTV": LEFT, "Lung_GTV": RIGHT, "PTV-5": LEFT, "PTV 5": RIGHT}] * 5)
    assert np.array_equal(prepared(data, labels={"lung - gtv": 1})[1]["c0"]["label"][0], LEFT)
    with pytest.raises(DataError, match="which count as one name"):
        prepared(data, labels={"PTV-5": 1})


def test_a_manifest_of_several_data_sets_must_name_their_descriptions(tmp_path):
    write_maps(tmp_path / "a", [LEFT] * 3, {"liver": 1})
    write_maps(tmp_path / "b", [RIGHT] * 3, {"kidney": 1})
    rows = [f"{name}/imagesTr/c{n}.nii,{name}/labelsTr/c{n}.nii," for name in "ab" for n in range(3)]
    for column, first, message in [
        ("note", "", "declare different labels"),
        ("dataset_json", "a/dataset.json", "no dataset.json names its values"),
        ("anotated", "liver", "call it annotated"),
    ]:
        (tmp_path / "list.csv").write_text("\n".join([f"image,label,{column}", rows[0] + first, *rows[1:]]))
        with pytest.raises(DataError, match=message):
            prepared(tmp_path / "list.csv", labels={"liver": 1, "kidney": 2})


def test_the_indices_of_adaptive_palettes_are_not_taken_for_labels(tmp_path):
    for number in range(5):
        save(tmp_path / "images" / f"{number}.png", texture(number, SHAPE[:2]))
        mask = Image.fromarray(255 * LEFT[..., 5]).convert("RGB").convert("P", palette=Image.Palette.ADAPTIVE)
        mask.save(save(tmp_path / "labels" / f"{number}.png", LEFT[..., 5]))
    with pytest.raises(DataError, match="has a palette in which 1 is #000000"):
        prepared(tmp_path)
    assert prepared(tmp_path, labels={"cell": "#ffffff"})[1]["0"]["label"].sum() == LEFT[..., 5].sum()


def test_fine_tuning_keeps_the_spellings_of_its_source(tmp_path):
    table = read_labeled(write_masks(tmp_path, [{"Lt Parotid": LEFT}, {"gl par li": LEFT}]))
    assign_values(table, learned=LabelTable({"Parotid_L": 4, "Lt Parotid": 4, "gl par li": 4, "cord": 2}))
    assert table.labels.names == ("background", "Parotid_L") and not table.lacking and not table.doubts
