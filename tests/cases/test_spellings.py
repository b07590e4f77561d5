"""Which names of structures are taken for spellings of one, and which have a side."""

import pytest

from monai_ext.cases.scans.sides import has_side
from monai_ext.cases.scans.spellings import likely_spellings

STRUCTURES = [
    ["Parotid_L", "Lt Parotid", "parotid left", "L_Parotid", "LeftParotid", "ParotidL", "Glnd_Parotid_L", "Partoid_L"],
    ["Parotid_R", "RT PAROTID", "RParotid", "rightparotid", "Parotid (R)", "Parotid gland rt."],
    ["Parotid", "Parotids"],
    ["SpinalCord", "Cord", "spinal_cord", "SPINAL CORD", "Spinal Cord"],
    ["Cord_PRV", "cordPRV"],
    ["Brainstem", "Brain Stem", "BrainStem", "Brainstm"],
    ["Mandible", "Bone_Mandible", "Mandibel", "Mandable"],
    ["BODY", "External"],
    ["OpticNrv_L", "Left optic nerve", "Nerve_Optic_L"],
    ["Esophagus", "Oesophagus"],
    ["PTV70", "PTV_70", "ptv 70"],
    ["rib_1", "Rib01"],
]
LONERS = [
    *("PTV56", "PTV5.6", "CTV70", "GTV70", "GTVp", "GTVn", "boostctv", "boostgtv", "rib_2", "rib_10", "Brain"),
    *("Cord+5", "Cord-5", "Cord_PRV5", "kidneyl", "kidneyr", "kidney", "adrenallt", "adrenalrt", "Ileum", "Ilium"),
    *(
        "LN_Neck_II",
        "LN_Neck_III",
        "Lung_LUL",
        "Lung_RUL",
        "Lung_LLL",
        "L1",
        "L2",
        "Bone",
        "Gland",
        "Ureter",
        "Urethra",
    ),
]


def test_spellings_are_grouped_and_other_structures_are_not():
    names = [*(name for group in STRUCTURES for name in group), *LONERS]
    groups = likely_spellings({name: [f"case of {name}"] for name in names})
    assert sorted(map(sorted, groups)) == sorted(map(sorted, STRUCTURES))


def test_the_most_frequent_spelling_is_first_and_no_case_has_two():
    assert likely_spellings({"Cord": "a", "SpinalCord": "bcd", "spinal cord": "ae"}) == [["SpinalCord", "spinal cord"]]


@pytest.mark.parametrize("name", ["Lt Parotid", "Rt Parotid", "kidney_left", "LungR", "L-Lens", "leftkidney"])
def test_names_with_a_side(name):
    assert has_side(name)


@pytest.mark.parametrize("name", ["liver", "vertebrae_L1", "cleft", "bright spot", "label_1", "Rectum", "PRV"])
def test_names_without_a_side(name):
    assert not has_side(name)


def test_one_case_with_both_spellings_does_not_part_them():
    assert likely_spellings({"Parotid_L": "abcd", "Lt Parotid": "aef"}) == [["Parotid_L", "Lt Parotid"]]
