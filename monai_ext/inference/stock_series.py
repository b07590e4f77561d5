"""The ids by which an exported config finds DICOM series, and refuses those that MONAI would misread.

MONAI's `PydicomReader` stacks all files of a folder by their instance numbers, and takes the step between slices from
the first and the last. It heeds neither the other positions nor how the stored values are to be shown.
"""

from __future__ import annotations

from typing import Any

_IS_DICOM = (
    "$lambda path: path.is_file() and path.name != 'DICOMDIR' and (path.suffix.lower() == '.dcm'"
    " or path.stat().st_size > 132 and np.fromfile(path, 'S4', 1, offset=128)[0] == b'DICM')"
)
_HEADERS = (
    "$lambda folder: [package('pydicom')[0].dcmread(path, stop_before_pixels=True)"
    " for path in folder.glob('[!.]*') if @is_dicom(path)]"
)
_POSITIONS = (
    "$lambda files: np.array([file.ImagePositionPatient"
    " for file in sorted(files, key=lambda file: file.InstanceNumber)], float)"
)
_IS_EVEN = (
    "$lambda places: np.abs(places - np.linspace(places[0], places[-1], len(places))).max()"
    " < 0.05 * np.linalg.norm(places[-1] - places[0]) / (len(places) - 1)"
)
# What may be wrong with a folder, and how its headers show that. Each test relies on those before it.
_FAULTS = {
    "holds several series": "len({file.get('SeriesInstanceUID') for file in files}) > 1",
    "is no stack of single gray slices": (
        "len(files) < 2"
        " or any((file.get('NumberOfFrames') or 1) > 1 or file.get('SamplesPerPixel') != 1 for file in files)"
    ),
    "has slices without an instance number, a position, an orientation or a pixel size": (
        "any(file.get(tag) in (None, '') for file in files"
        " for tag in ('InstanceNumber', 'ImagePositionPatient', 'ImageOrientationPatient', 'PixelSpacing'))"
    ),
    "repeats an instance number": "len({file.InstanceNumber for file in files}) < len(files)",
    "has slices of several orientations or pixel sizes": (
        "np.ptp([[*file.ImageOrientationPatient, *file.PixelSpacing] for file in files], axis=0).max() > 1e-3"
    ),
    "has slices that are not evenly spaced in the order of their instance numbers": "not @is_even(@positions(files))",
    "has values that are inverted, or that a slope and an intercept do not give": (
        "any(file.get('PhotometricInterpretation') != 'MONOCHROME2' or 'ModalityLUTSequence' in file"
        " or file.get('RescaleSlope', 1) == 0"
        " or file.get('Modality') in ('PT', 'NM') and not file.get('Units') for file in files)"
    ),
    "mixes several units": "len({file.get('Units') for file in files}) > 1",
}
_REFUSE = (
    "$lambda folder, fault: fault"
    " and sys.exit(f'{folder} {fault}, which MONAI would misread. Use monai-ext predict, or convert it to NIfTI.')"
)


def series_ids() -> dict[str, Any]:
    """Among them is `series`: the folders with DICOM images among the paths that are `found`."""
    fault = "".join(f"{fault!r} if {test} else " for fault, test in _FAULTS.items())
    return {
        "is_dicom": _IS_DICOM,
        "headers": _HEADERS,
        "positions": _POSITIONS,
        "is_even": _IS_EVEN,
        "fault": f"$lambda files: {fault}None",
        "refuse": _REFUSE,
        "dicom_folders": "$sorted({path.parent for path in @found if @is_dicom(path)})",
        "series": (
            "$[@refuse(folder, @fault(files)) or folder for folder, files in zip(@dicom_folders, map(@headers,"
            " @dicom_folders)) if any('Rows' in file for file in files)]"
        ),
    }
