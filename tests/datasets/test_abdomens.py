import nibabel as nib
import numpy as np

from monai_ext.datasets.synthetic.abdomens import ABDOMEN_LABELS, make_abdomen, write_abdomens


def test_organs_have_an_adults_sizes_sides_and_units(tmp_path):
    image, label = (nib.load(path) for path in sorted(write_abdomens(tmp_path, 1).glob("*/*.nii")))
    units, values = np.asarray(image.dataobj), np.asarray(label.dataobj)
    assert nib.aff2axcodes(image.affine) == ("R", "A", "S") and (units == make_abdomen(0)[0]).all()
    for name, milliliters, side in (("liver", (1000, 2000), 1), ("spleen", (120, 420), -1), ("kidneys", (200, 400), 0)):
        inside = values == ABDOMEN_LABELS[name]
        assert milliliters[0] < inside.sum() * np.prod(image.header.get_zooms()) / 1000 < milliliters[1]
        assert np.rint(4 * (np.nonzero(inside)[0].mean() / len(inside) - 0.5)) == side
        assert 90 < np.median(units[inside]) < 230
    assert abs(units[:3, -3:].mean() + 1000) < 5 and (values != make_abdomen(1)[1]).mean() > 0.02
