"""Reading a 300-slice 512x512 CT series beside SimpleITK, and scanning folders of 3,000 and 30,000 DICOM files.

Every call starts with no remembered headers, and ours includes the digest. The files are in the system's page cache.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from pydicom import uid
from timing import describe_machine, extra_memory, interleaved

from monai_ext.io.dicom import folders
from monai_ext.io.volumes import list_volumes, read_grid, read_volume, volume_files
from monai_ext.utils.caching import BoundedCache

SERIES_LENGTH = 100


def scanner_header(side):
    """Of a GE scanner's slice that comes with pydicom: all public elements, and 40 private ones."""
    dataset = pydicom.examples.ct
    for tag in [element.tag for element in dataset if element.is_private][40:]:
        del dataset[tag]
    dataset.pop("PixelPaddingValue", None)
    dataset.Rows = dataset.Columns = side
    dataset.PixelRepresentation, dataset.BitsStored, dataset.HighBit = 0, 12, 11
    dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
    return dataset


def write_series(folder, count, side=512, syntax=None):
    """Slices of a noisy disk in air, under names that are not in their order."""
    folder.mkdir(exist_ok=True)
    dataset, rng = scanner_header(side), np.random.default_rng(0)
    disk = 1000 * (np.hypot(*np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]) < 0.8)
    for level in range(count):
        dataset.InstanceNumber, dataset.ImagePositionPatient = level + 1, [-150, -150, 2.5 * level]
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
        pixels = (disk + rng.integers(0, 60, disk.shape)).astype(np.uint16)
        if syntax:
            dataset.compress(syntax, pixels, generate_instance_uid=False)
        else:
            dataset.PixelData = pixels.tobytes()
        dataset.save_as(folder / f"{rng.integers(2**60):x}")
    return len(dataset)


def forget_headers():
    folders._scans = BoundedCache(folders._scans.megabytes)


def read_series(folder, title, rounds, syntax=None):
    elements = write_series(folder, 300, syntax=syntax)

    def ours():
        forget_headers()
        return read_volume(folder).array[0].T

    def simple_itk():
        reader = SimpleITK.ImageSeriesReader()
        reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(folder)))
        return SimpleITK.GetArrayFromImage(reader.Execute())

    array, contestants = ours(), {"read_volume": ours, "SimpleITK": simple_itk}
    assert np.array_equal(array, simple_itk())
    size = array.nbytes / 2**20
    print(f"300 x 512 x 512, {title}, {elements} elements a header, {size:.0f} MB of {array.dtype} voxels")
    times = interleaved(contestants, rounds)
    for name, seconds in times.items():
        memory = extra_memory(contestants[name])
        print(
            f"  {name:<12}{seconds:6.2f} s {seconds / times['SimpleITK']:5.2f}x {memory:5.0f} MB {memory / size:4.1f}x"
        )


def write_export(folder, count):
    """Many series in one folder. The pixels are holes in sparse files, since 30,000 slices would take 15 GB."""
    write_series(first := folder.with_name(f"{folder.name}_first"), SERIES_LENGTH)
    folder.mkdir()
    for path in first.iterdir():
        content, series = path.read_bytes(), pydicom.dcmread(path).SeriesInstanceUID.encode()
        header = content[: content.index(b"\xe0\x7f\x10\0") + 12]
        for number in range(count // SERIES_LENGTH):
            with open(folder / f"{path.name}{number}", "wb") as file:
                file.write(header.replace(series, series[:-4] + b"%04d" % number))
                file.truncate(len(header) + 512 * 512 * 2)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def scan(folder, count):
    """Microseconds for each file, to list the series and then get the grid and the files of each."""
    write_export(folder, count)
    forget_headers()
    before, start = bytes_read(), time.perf_counter()
    found = list_volumes(folder)
    listed = time.perf_counter()
    assert sum(read_grid(path).shape[2] for path in found) == sum(len(volume_files(path)) for path in found) == count
    end, each = time.perf_counter(), (bytes_read() - before) / count
    print(
        f"{count:>6,} files in {len(found)} series: {listed - start:5.2f} s to list, {end - listed:.2f} s for grids "
        f"and files, {1e6 * (end - start) / count:.0f} us and {each / 1024:.1f} of 512 kB a file"
    )
    return (end - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    describe_machine()
    with tempfile.TemporaryDirectory() as name:
        read_series(Path(name, "plain"), "uncompressed", rounds)
        read_series(Path(name, "jpeg_ls"), "JPEG-LS", rounds, uid.JPEGLSLossless)
        small, large = (scan(Path(name, str(count)), count) for count in (3000, 30000))
    print(f"Ten times the files take {10 * large / small:.1f} times as long.")


if __name__ == "__main__":
    main()
