"""Cut-off, oversized and mutated files of each format, read in a real process under a memory cap."""

import gzip
import re
import resource
import sys
import time
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from monai_ext.errors import DataError
from monai_ext.io import read_volume
from monai_ext.io.geometry import Grid
from monai_ext.io.label_files import read_structures, write_labels, write_structures
from monai_ext.io.structures import Structure
from monai_ext.io.volumes import read_grid
from tests.support import clinical
from tests.support.processes import launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

ARRAY = np.random.RandomState(0).randint(0, 3000, (36, 34, 3)).astype(np.uint16)
LABELS = np.zeros(ARRAY.shape, np.uint8)
LABELS[2:9, 3:8], LABELS[20:, 25:, 1:] = 1, 2
NAMES = {"liver": 1, "spleen": 2}
RING = np.pad(np.zeros((3, 3, 3), bool), [(4, 4), (4, 4), (0, 0)], constant_values=True)
OVERLAPPING = [Structure(name, at, [(np.s_[at : at + 11, 0:11, 0:3], RING)]) for name, at in NAMES.items()]
AFFINE = np.diag([-0.5, -0.75, 2, 1])
GRID = Grid(ARRAY.shape, 1, AFFINE)
LABEL_KINDS = ("seg", "rtstruct", "our_rtstruct", "slicer", "our_seg", "rle_seg", "layers", "masks")
TIFFS = {
    "tiff": {"metadata": None},
    "tiff_zlib": {"compression": "zlib"},
    "imagej": {"imagej": True, "metadata": {"axes": "ZYX"}},
    "imagej_one_page": {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
    "ome": {"ome": True, "metadata": {"axes": "ZYX"}},
}
ITK = {
    "nrrd": ("a.nrrd", {"encoding": "raw"}),
    "nrrd_gzip": ("a.nrrd", {}),
    "nrrd_text": ("a.nrrd", {"encoding": "ascii"}),
    "nhdr": ("a.nhdr", {"encoding": "raw"}),
    "mha": ("a.mha", {}),
    "mha_zlib": ("a.mha", {"CompressedData": True}),
    "mhd": ("a.mhd", {}),
}
KINDS = ["nifti", *ITK, *TIFFS, "tiff_lzw", "dicom", *clinical.SYNTAXES, "enhanced", *LABEL_KINDS]


def specimen(kind, folder):
    """What to read, and the file to damage. Of a series that is its last slice, which leaves no gap."""
    folder.mkdir()
    path = folder / ("a.tif" if kind in (*TIFFS, "tiff_lzw") else "a.dcm")
    if kind == "nifti":
        nib.save(nib.Nifti1Image(ARRAY, AFFINE), path := folder / "a.nii.gz")
    elif kind in ITK:
        name, fields = ITK[kind]
        path = (clinical.write_mha if kind[0] == "m" else clinical.write_nrrd)(folder / name, ARRAY, AFFINE, **fields)
        return path, max(folder.iterdir(), key=lambda file: file.stat().st_size)
    elif kind in TIFFS:
        tifffile.imwrite(path, ARRAY.T, photometric="minisblack", **TIFFS[kind])
    elif kind == "tiff_lzw":
        first, *others = map(Image.fromarray, ARRAY.T)
        first.save(path, save_all=True, append_images=others, compression="tiff_lzw")
    elif kind == "enhanced":
        clinical.write_enhanced(path, ARRAY, AFFINE)
    elif kind == "slicer":
        write_labels(path := folder / "a.seg.nrrd", LABELS, GRID, NAMES)
    elif kind == "layers":
        write_structures(path := folder / "a.seg.nrrd", OVERLAPPING, GRID)
    elif kind == "masks":
        for structure in OVERLAPPING:
            path = clinical.write_nrrd(folder / f"{structure.name}.nrrd", structure.mask(GRID.shape), AFFINE)
        return folder, path
    elif kind == "rtstruct":
        squares = [[[1.5, 1.5, z], [9.5, 1.5, z], [9.5, 9.5, z], [1.5, 9.5, z]] for z in range(3)]
        clinical.write_rtstruct(path, {"liver": squares, "spleen": squares[1:]}, AFFINE)
    else:
        last = clinical.write_series(folder / "ct", ARRAY[..., :1] if kind in clinical.SYNTAXES else ARRAY, AFFINE)[-1]
        if kind == "seg":
            clinical.write_seg(path, last.parent, LABELS, AFFINE, NAMES)
        elif kind == "rle_seg":
            clinical.compress_bits(clinical.write_seg(path, last.parent, LABELS, AFFINE, NAMES))
        elif kind == "our_seg":
            write_structures(path, OVERLAPPING, read_grid(last.parent))
        elif kind == "our_rtstruct":
            write_structures(path := folder / "a.rtstruct.dcm", OVERLAPPING, read_grid(last.parent))
        else:
            if kind != "dicom":
                clinical.recode(last, kind)
            return last.parent, last
    return path, path


def read(kind, path):
    if kind in LABEL_KINDS:
        return np.stack([item.mask(GRID.shape) for item in read_structures(path, GRID).items] or [LABELS * 0])
    return read_volume(path).array


def cuts(kind, file):
    content = file.read_bytes()
    uid = content.find(b"\x20\0\x0e\0") + 20  # within the series' UID
    ends = {*np.linspace(0, len(content), 25, endpoint=False, dtype=int), *(len(content) - 3**n for n in range(6)), uid}
    return [content[: max(0, end)] for end in sorted(ends)]


def mutations(kind, file, count=25):
    content, rng = np.frombuffer(file.read_bytes(), np.uint8), np.random.RandomState(0)
    start = max(0, content.tobytes().find(b"\xe0\x7f\x10\0")) if kind.startswith(("jpeg", "rle")) else 0
    for number in range(count):
        changed = content.copy()
        end = min(len(content), start + (120, 600, len(content))[number % 3])
        changed[rng.randint(start, end, 2)] = rng.randint(0, 256, 2)
        yield changed.tobytes()


def zeros(wbits, start=b""):
    """A stream of `start` and 2 GB of zeros, which never ends."""
    stream = zlib.compressobj(9, wbits=wbits)
    first = stream.compress(start) + stream.flush(zlib.Z_FULL_FLUSH)
    return first + (stream.compress(bytes(2**20)) + stream.flush(zlib.Z_FULL_FLUSH)) * 2**11


def _edited(file, **elements):
    dataset, original = pydicom.dcmread(file), file.read_bytes()
    dataset.update(elements)
    dataset.save_as(file)
    content = file.read_bytes()
    file.write_bytes(original)
    return content


def _oversized_dicom(kind, file):
    dataset, content = pydicom.dcmread(file), file.read_bytes()
    if "rtstruct" in kind:
        at = content.find(b"\x06\x30\x50\0") + 4  # the length of a contour
        yield content[:at] + (2**32 - 16).to_bytes(4, "little") + content[at + 4 :]
        return
    for side in (30000, 65535):
        yield _edited(file, Rows=side, Columns=side)
    yield _edited(file, NumberOfFrames=2**31 - 1)
    if kind == "deflated":
        at = 144 + dataset.file_meta.FileMetaInformationGroupLength
        yield content[:at] + zeros(-15, zlib.decompress(content[at:], -15))
        yield content[:at] + zeros(-15)
    if kind.startswith("jpeg"):
        stream = next(pydicom.encaps.generate_frames(dataset.PixelData))
        size = b"\0\0\0\x24\0\0\0\x22" if kind == "jpeg_2000" else b"\0\x22\0\x24"
        huge, swapped = re.sub(rb"\0[\x22\x24]", b"\x75\x30", size), size[len(size) // 2 :] + size[: len(size) // 2]
        for changed in (stream.replace(size, huge), stream.replace(size, swapped), stream[: len(stream) // 2]):
            yield _edited(file, PixelData=pydicom.encaps.encapsulate([changed]))
        yield _edited(file, Rows=30000, Columns=30000).replace(size, huge)


def _oversized_tiff(kind, file):
    content = file.read_bytes()
    for side in (20000, 65535):
        with tifffile.TiffFile(file, mode="r+b") as tiff:
            for page in list(tiff.pages):
                for name in ("ImageWidth", "ImageLength"):
                    page.aspage().tags[name].overwrite(side)
        yield file.read_bytes()
        file.write_bytes(content)
    if kind == "ome":
        with tifffile.TiffFile(file) as tiff:
            text = tiff.ome_metadata
        for count in (4, 10**6, 10**9):
            tifffile.tiffcomment(file, text.replace('SizeZ="3"', f'SizeZ="{count}"'))
            yield file.read_bytes()
    if kind == "tiff_zlib":
        strips = iter([zeros(15)] * 3)
        tifffile.imwrite(file, strips, shape=ARRAY.T.shape, dtype="u2", compression="zlib", photometric="minisblack")
        yield file.read_bytes()


def oversized(kind, file):
    content = file.read_bytes()
    if file.suffix == ".dcm":
        yield from _oversized_dicom(kind, file)
    elif file.suffix == ".tif":
        yield from _oversized_tiff(kind, file)
    elif kind == "nifti":
        plain = gzip.decompress(content)
        yield gzip.compress(plain[:42] + np.int16([1200] * 3).tobytes() + plain[48:])
        yield zeros(31, plain)
    elif b"36 34 3" in content:
        for sides in (b"1200 1200 1200", b"60000 60000 60000", b"36 34 99999999999", b"36 -34 3"):
            yield content.replace(b"36 34 3", sides)
        if kind in ("nrrd_gzip", "mha_zlib", "slicer", "layers", "masks"):
            yield content[: re.search(rb"\n\n|LOCAL\n", content).end()] + zeros(15 if kind == "mha_zlib" else 31)
    else:
        yield content * 2


def _peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def attempt(kind, damage, path, file, whole):
    """What is wrong with how the file is treated, if anything."""
    start, peak = time.process_time(), _peak_mb()
    try:
        values = read(kind, path)
        if damage is not mutations and not np.array_equal(values, whole):
            return "it is read with wrong voxels"
    except DataError as error:
        if str(path) not in str(error) and str(file) not in str(error):
            return f"it is not named in: {error}"
        if re.search("fit in memory|allocate", str(error)) and damage is not mutations and "rtstruct" not in kind:
            return f"only the cap stopped it: {error}"
    if time.process_time() - start > 2 or _peak_mb() - peak > 200:
        return f"it takes {time.process_time() - start:.1f} s and {_peak_mb() - peak:.0f} MB"


def _attempt_all(folder, damage):
    specimens = {kind: specimen(kind, folder / kind) for kind in KINDS}
    wholes, faults = {kind: read(kind, path) for kind, (path, _) in specimens.items()}, []
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for kind, (path, file) in specimens.items():
        assert kind in LABEL_KINDS or np.array_equal(wholes[kind][0], ARRAY[..., : wholes[kind].shape[3]]), kind
        for number, content in enumerate(list(damage(kind, file))):
            print(kind, number, flush=True)  # the last line tells what made the process abort
            file.unlink()
            file.write_bytes(content)
            if fault := attempt(kind, damage, path, file, wholes[kind]):
                faults.append(f"{kind} {number}: {fault}")
    return faults


@pytest.mark.parametrize("damage", [cuts, oversized, mutations])
def test_a_damaged_file_is_refused_by_name_at_little_cost(tmp_path, damage):
    assert launch(1, _attempt_all, tmp_path, damage).ok().results == [[]]
