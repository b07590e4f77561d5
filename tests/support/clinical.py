"""Writers of clinical formats that use nothing of monai_ext. Each takes (X, Y, Z) and an affine to RAS+ millimeters."""

import itertools
from pathlib import Path

import gdcm
import highdicom
import metaimageio
import nibabel
import nrrd
import numpy as np
import pydicom
import SimpleITK
from pydicom import uid
from pydicom.sr.coding import Code

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
AXIS_ORDERS = list(itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)))
SYNTAXES = {
    **{"implicit": uid.ImplicitVRLittleEndian, "big_endian": uid.ExplicitVRBigEndian, "rle": uid.RLELossless},
    **{"deflated": uid.DeflatedExplicitVRLittleEndian, "jpeg_ls": uid.JPEGLSLossless},
    **{"jpeg_2000": uid.JPEG2000Lossless, "jpeg_lossless": uid.JPEGLosslessSV1},
}


def reordered(array, affine, order, signs):
    """The same volume with its axes flipped and then permuted, by one of the 48 `AXIS_ORDERS`."""
    flip = np.diag([*signs, 1.0])
    flip[:3, 3] = [(side - 1) * (sign < 0) for side, sign in zip(array.shape, signs, strict=True)]
    return array[:: signs[0], :: signs[1], :: signs[2]].transpose(order), (affine @ flip)[:, [*order, 3]]


def _decimals(values):
    return [f"{value:.9g}" for value in np.ravel(values)]


def _axes(affine):
    """In DICOM's space: the affine, the voxel size, and the directions as rows."""
    affine = LPS @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    return affine, spacing, (affine[:3, :3] / spacing).T


def _as_stored(array):
    """16-bit values and their slope. Only what is no whole number of 16 bits is scaled, and so rounded."""
    for kind in (np.uint16, np.int16) if array.dtype.kind == "u" else (np.int16, np.uint16):
        with np.errstate(invalid="ignore"):
            if np.array_equal(array.astype(kind), array):
                return array.astype(kind), 1
    slope = float(f"{np.abs(array).max() / 32000:.6g}")
    return np.rint(array / slope).astype(np.int16), slope


def slices(array, affine, patient="P1", **tags):
    """The data sets of a classic series. A tag may be a function of the slice's number; None leaves it out."""
    (affine, spacing, directions), (stored, slope) = _axes(affine), _as_stored(np.asarray(array))
    shared = {
        **dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "ReferringPhysicianName"), ""),
        **{name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        **{"PatientID": patient, "PatientName": f"{patient}^Test", "StudyID": "1", "SeriesNumber": 1},
        **{"StudyDate": "20200101", "StudyTime": "120000", "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"]},
        **{"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "SpecificCharacterSet": "ISO_IR 192"},
        **{"Columns": stored.shape[0], "Rows": stored.shape[1], "SamplesPerPixel": 1},
        **{"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": int(stored.dtype == np.int16)},
        **{"PhotometricInterpretation": "MONOCHROME2", "RescaleSlope": str(slope), "RescaleIntercept": "0"},
        **{"PixelSpacing": _decimals(spacing[1::-1]), "SliceThickness": _decimals(spacing[2])},
        "ImageOrientationPatient": _decimals(directions[:2]),
    }
    for level in range(stored.shape[2]):
        own = {"SOPInstanceUID": uid.generate_uid(), "InstanceNumber": level + 1}
        own["ImagePositionPatient"] = _decimals((affine @ [0, 0, level, 1])[:3])
        dataset = pydicom.Dataset()
        with pydicom.config.disable_value_validation():
            for keyword, value in {**shared, **own, **tags}.items():
                if (value := value(level) if callable(value) else value) is not None:
                    setattr(dataset, keyword, value)
        dataset.add_new("PixelData", "OW", stored[..., level].T.tobytes())
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        yield dataset


def write_series(folder, array, affine, patient="P1", **tags):
    """Write `slices` as `0000.dcm` and so on, and return the paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder) / f"{level:04d}.dcm" for level in range(array.shape[2])]
    for path, dataset in zip(paths, slices(array, affine, patient, **tags), strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def recode(path, syntax):
    """Store a file again in one of the `SYNTAXES`. GDCM does the compressing."""
    syntax = SYNTAXES[syntax]
    if not syntax.is_compressed:
        dataset = pydicom.dcmread(path)
        if not syntax.is_little_endian:
            dataset.PixelData = np.frombuffer(dataset.PixelData, np.uint16).byteswap().tobytes()
        dataset.walk(lambda *_: None)  # which decodes every element
        dataset.file_meta.TransferSyntaxUID = syntax
        return pydicom.dcmwrite(path, dataset, implicit_vr=syntax.is_implicit_VR, little_endian=syntax.is_little_endian)
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.Writer()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str.__str__(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    reader.GetFile().GetDataSet().Replace(change.GetOutput().GetDataElement())
    reader.GetFile().GetHeader().Clear()
    reader.GetFile().GetHeader().SetDataSetTransferSyntax(change.GetOutput().GetTransferSyntax())
    writer.SetFile(reader.GetFile())
    writer.SetFileName(str(path))
    assert writer.Write()


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def write_enhanced(path, array, affine, patient="P1", **tags):
    """One multi-frame file, in which each frame has its own place and rescale."""
    frames = list(slices(array, affine, patient, SOPClassUID=uid.EnhancedCTImageStorage, **tags))
    groups = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }

    def moved(frame, groups):
        return item(**{name: [item(**{key: frame.pop(key).value for key in keys})] for name, keys in groups.items()})

    dataset = frames[0]
    dataset.PerFrameFunctionalGroupsSequence = [moved(frame, groups) for frame in frames]
    dataset.SharedFunctionalGroupsSequence = [moved(dataset, shared)]
    dataset.NumberOfFrames, dataset.PixelData = len(frames), b"".join(frame.PixelData for frame in frames)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def write_rtstruct(path, contours, affine, kind="CLOSED_PLANAR"):
    """`contours` is name -> arrays (points, 3) of voxel indices. Sequences have no stated length, as is common."""
    dataset = item(SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID=uid.generate_uid(), Modality="RTSTRUCT")
    dataset.StructureSetROISequence, dataset.ROIContourSequence, affine = [], [], LPS @ affine
    for number, (name, outlines) in enumerate(contours.items(), 1):
        points = [_decimals(np.asarray(outline) @ affine[:3, :3].T + affine[:3, 3]) for outline in outlines]
        drawn = [
            item(ContourGeometricType=kind, NumberOfContourPoints=len(xyz) // 3, ContourData=xyz) for xyz in points
        ]
        dataset.StructureSetROISequence.append(item(ROINumber=number, ROIName=name))
        dataset.ROIContourSequence.append(item(ReferencedROINumber=number, ContourSequence=drawn))
    for element in dataset.iterall():
        element.is_undefined_length = element.VR == "SQ"
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return Path(path)


def write_seg(path, series_folder, label_map, affine, names):
    """A binary SEG that refers to the series, in the axis order of `affine`. Segments count from 1, by value."""
    datasets = [pydicom.dcmread(file) for file in sorted(Path(series_folder).iterdir()) if file.is_file()]
    names = sorted((value, name) for name, value in names.items() if value)
    (affine, spacing, directions), tissue = _axes(affine), Code("85756007", "SCT", "Tissue")
    positions = [(affine @ [0, 0, level, 1])[:3].round(6).tolist() for level in range(label_map.shape[2])]
    across, down, apart = spacing.round(7).tolist()
    segmentation = highdicom.seg.Segmentation(
        [dataset for dataset in datasets if dataset.Modality not in ("SEG", "RTSTRUCT")],
        np.stack([value == label_map.T for value, _ in names], -1),
        "BINARY",
        [highdicom.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, (_, name) in enumerate(names, 1)],
        *(uid.generate_uid(), 99, uid.generate_uid(), 1, "tests", "tests", "1", "1"),
        plane_positions=[highdicom.PlanePositionSequence("PATIENT", position) for position in positions],
        plane_orientation=highdicom.PlaneOrientationSequence("PATIENT", directions[:2].ravel().round(9).tolist()),
        pixel_measures=highdicom.PixelMeasuresSequence([down, across], apart, apart),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    segmentation.save_as(path)
    return Path(path)


def compress_bits(path, is_packed=True):
    """Store a binary SEG again as RLE, with a bit or a byte for each pixel."""
    dataset = pydicom.dcmread(path)
    count = int(dataset.NumberOfFrames)
    bits = np.unpackbits(np.frombuffer(dataset.PixelData, np.uint8), bitorder="little")
    streams = []
    for frame in bits[: count * dataset.Rows * dataset.Columns].reshape(count, -1):
        row = np.packbits(frame, bitorder="little") if is_packed else frame
        carrier = pydicom.Dataset()
        carrier.set_pixel_data(row[None], "MONOCHROME2", 8)
        streams.append(pydicom.pixels.encoders.RLELosslessEncoder.encode(carrier, encoding_plugin="pydicom"))
    dataset.file_meta.TransferSyntaxUID = uid.RLELossless
    dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate(streams))
    dataset.save_as(path)
    return Path(path)


def write_nrrd(path, array, affine, **fields):
    """Further header `fields` replace the usual ones, and None leaves one out. `.nhdr` makes a pair of files."""
    affine = LPS @ affine
    header = {"space": "left-posterior-superior", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    header = {key: value for key, value in {**header, "kinds": ["domain"] * 3, **fields}.items() if value is not None}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), np.asarray(array), header, compression_level=1)
    return Path(path)


def write_mha(path, array, affine, **fields):
    """`.mhd` makes a pair of files."""
    affine, spacing, directions = _axes(affine)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    geometry = {"ElementSpacing": spacing, "Offset": affine[:3, 3], "TransformMatrix": directions.T}
    metaimageio.write(str(path), np.ascontiguousarray(array.T), **{**geometry, **fields})
    return Path(path)


def load(path):
    """(X, Y, Z) and its affine, by NiBabel, pynrrd, metaimageio or, for a folder of DICOM files, SimpleITK."""
    path, affine = Path(path), np.eye(4)
    if ".nii" in path.suffixes:
        return np.asarray(nibabel.load(path).dataobj), nibabel.load(path).affine
    if path.suffix == ".nrrd":
        array, header = nrrd.read(str(path))
        affine[:3] = np.column_stack([*header["space directions"][-3:], header["space origin"]])
        return array, affine if header["space"].startswith("right") else LPS @ affine
    if path.is_dir():
        image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)))
        affine[:3] = np.column_stack([np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()])
        return SimpleITK.GetArrayFromImage(image).T, LPS @ affine
    array, header = metaimageio.read(str(path))
    axes = header["NDims"]
    affine[:axes, :axes] = header.get("TransformMatrix", np.eye(axes)) * header.get("ElementSpacing", 1)
    affine[:axes, 3] = header.get("Offset", 0)
    return np.atleast_3d(array.T), LPS @ affine


def assert_same(found, expected, rtol=0):
    """Two pairs of (X, Y, Z) and affine have the same values at the same places, in whichever axis order."""
    ours, theirs = (nibabel.Nifti1Image(np.asarray(array, float), affine) for array, affine in (found, expected))
    ours, theirs = nibabel.as_closest_canonical(ours), nibabel.as_closest_canonical(theirs)
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=2e-3)
    np.testing.assert_allclose(ours.dataobj, theirs.dataobj, rtol=rtol, strict=True)
