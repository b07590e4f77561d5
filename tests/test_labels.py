import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.errors import SettingError
from monai_ext.labels import LabelTable


@pytest.mark.parametrize(
    "labels",
    [
        {"rib": 117, "background": 0, "liver": 5},
        {"0": "background", "117": "rib", "5": "liver"},
        {" liver ": "5", "rib": 117.0},
        {"liver": torch.tensor([5, 5]), "rib": [117]},
    ],
)
def test_every_spelling_gives_one_table(labels):
    assert list(LabelTable(labels).as_dict().items()) == [("background", 0), ("liver", 5), ("rib", 117)]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"1": "a", "2": "a"}, "stands for the values"),
        ({"a": -1}, "whole value"),
        ({"a": 1.5}, "whole value"),
        ({"a": float("nan")}, "whole value"),
        ({"0": None, "1": "a"}, "value '0' needs a name"),
        ({"": 1}, "needs a name"),
        ({"background": 0}, "nothing but the background"),
        ("liver", "must map names"),
    ],
)
def test_bad_tables_are_refused(labels, message):
    with pytest.raises(SettingError, match=message):
        LabelTable(labels)


@given(st.sets(st.integers(1, 300), min_size=1, max_size=6), st.lists(st.integers(-3, 310), min_size=1))
def test_ranks_are_places_in_value_order(values, voxels):
    table, order = LabelTable({f"l{v}": v for v in values}), [0, *sorted(values)]
    expected = [order.index(v) if v in order else len(order) for v in voxels]
    assert table.ranks(torch.tensor(voxels)).tolist() == table.ranks(torch.tensor(voxels).float()).tolist() == expected


def test_names_that_share_a_value_are_one_label():
    table = LabelTable({"Parotid_L": 3, "cord": 1, "Lt Parotid": 3})
    assert table.as_dict() == {"background": 0, "cord": 1, "Parotid_L": 3} and table.spellings["Lt Parotid"] == 3
