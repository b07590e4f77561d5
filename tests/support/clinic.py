"""OpenKBP as a planning system would export it, and a reader of its contours. Neither uses anything of monai_ext."""

import sys

import nibabel
import numpy as np
import pydicom
from matplotlib.path import Path as Polygon
from scipy import ndimage
from skimage.measure import find_contours

from tests.support import clinical
from tests.support.processes import launch

ORGANS = [
    ("Brainstem", "Brain Stem", "Brainstm"),
    ("SpinalCord", "Cord", "spinal cord"),
    ("Parotid_R", "Rt Parotid", "parotid right"),
    ("Parotid_L", "Lt Parotid", "parotid left"),
    ("Mandible", "Bone_Mandible", "mandibel"),
]
TARGETS = ("PTV56", "PTV63", "PTV70")


def _outlines(mask):
    planes = enumerate(np.pad(mask, [(1, 1), (1, 1), (0, 0)]).transpose(2, 0, 1))
    lines = [(level, line[:-1] - 1) for level, plane in planes for line in find_contours(plane, 0.5)]
    return [np.column_stack([line, np.full(len(line), level)]) for level, line in lines]


def write_export(source, root, count, slices=None, side=None):
    """A folder for each patient, with a CT and a structure set that lacks one organ in five, or lists it undrawn.

    With `slices` and `side`, the scans are cut to that size around the parotids.
    """
    for number, path in enumerate(sorted((source / "imagesTr").iterdir())[:count]):
        image, organs, targets = (
            nibabel.load(source / kind / path.name) for kind in ("imagesTr", "labelsTr", "targets")
        )
        if slices:
            middle = np.argwhere(np.isin(organs.dataobj, (3, 4))).mean(0).astype(int)
            part = tuple(
                slice(max(0, at - n // 2), at + n // 2) for at, n in zip(middle, (side, side, slices), strict=True)
            )
            image, organs, targets = (volume.slicer[part] for volume in (image, organs, targets))
        scan = np.asarray(image.dataobj).astype(np.int16)
        masks = {"BODY": ndimage.binary_fill_holes(scan > -500, np.ones((3, 3, 1)))}
        for value, name in enumerate(TARGETS, 1):
            masks[name] = np.asarray(targets.dataobj) >= value
        for value, names in enumerate(ORGANS, 1):
            is_drawn = value != 1 + number % len(ORGANS)
            if is_drawn or number % 2:
                masks[names[number % 3]] = (np.asarray(organs.dataobj) == value) & is_drawn
        patient = path.name.partition(".")[0]
        first, *_ = clinical.write_series(root / patient, scan, image.affine, patient)
        contours = {name: _outlines(mask) for name, mask in masks.items()}
        structures = pydicom.dcmread(clinical.write_rtstruct(root / patient / "RS.dcm", contours, image.affine))
        series = pydicom.dcmread(first)
        for name in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"):
            setattr(structures, name, series.get(name))
        study = clinical.item(RTReferencedSeriesSequence=[clinical.item(SeriesInstanceUID=series.SeriesInstanceUID)])
        space = clinical.item(FrameOfReferenceUID=series.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        structures.ReferencedFrameOfReferenceSequence = [space]
        structures.SeriesInstanceUID = pydicom.uid.generate_uid()
        structures.save_as(root / patient / "RS.dcm")


def volumes(series, folder):
    """By name, the milliliters of each structure that has contours: the voxels whose centers lie in an odd number."""
    scan, affine = clinical.load(series)
    to_index = np.linalg.inv(clinical.LPS @ affine)
    centers = np.argwhere(np.ones(scan.shape[:2]))
    dataset = pydicom.dcmread(folder / "RS.dcm")
    found = {}
    for roi, drawn in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        mask = np.zeros((scan.shape[2], len(centers)), bool)
        for contour in drawn.ContourSequence:
            points = nibabel.affines.apply_affine(to_index, np.reshape(contour.ContourData, (-1, 3)).astype(float))
            mask[round(points[0, 2])] ^= Polygon(points[:, :2]).contains_points(centers)
        if drawn.ContourSequence:
            found[roi.ROIName] = mask.sum() * abs(np.linalg.det(affine)) / 1000
    return found


def _main(words):
    from monai_ext.cli import main

    sys.exit(main(words))


def command(*words):
    """`monai-ext` with these words, in a process of its own."""
    return launch(1, _main, list(map(str, words))).ok()
