"""Segment a scan with an export in MONAI Label's BundleInferTask and in MONAI Deploy's bundle operator.

Deploy gets the scan as a DICOM series, through its own loader. Exits non-zero unless both results agree with the
EXPECTED label map to a Dice of 0.995. It needs monailabel and monai-deploy-app-sdk, and not monai_ext.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from monai.deploy.conditions import CountCondition
from monai.deploy.core import AppContext, Application, Image, IOType, Operator
from monai.deploy.operators.dicom_data_loader_operator import DICOMDataLoaderOperator
from monai.deploy.operators.dicom_series_selector_operator import DICOMSeriesSelectorOperator
from monai.deploy.operators.dicom_series_to_volume_operator import DICOMSeriesToVolumeOperator
from monai.deploy.operators.monai_bundle_inference_operator import IOMapping, MonaiBundleInferenceOperator
from monailabel.tasks.infer.bundle import BundleInferTask
from pydicom import Dataset, uid


def in_ras(image):
    return np.asarray(nibabel.as_closest_canonical(image).dataobj)


def with_label(export, scan):
    task = BundleInferTask(str(export), {}, load_strict=True)
    path, info = task({"image": str(scan), "device": "cpu"})
    print(f"MONAI Label names the labels {info['label_names']}.")
    labels = in_ras(nibabel.load(path))
    Path(path).unlink()
    return labels


def write_series(scan, folder):
    """In 12 bits, so this suits a model that normalizes each scan by itself."""
    image = nibabel.load(scan)
    voxels, lps = image.get_fdata(), np.diag([-1, -1, 1, 1]) @ image.affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    if not np.isclose(spacing[0], spacing[1]):
        sys.exit("Give a scan with square pixels: Deploy's DICOM loader exchanges the two values of PixelSpacing.")
    shared = {name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID")}
    for number, pixels in enumerate(np.rint(4095 * (voxels - voxels.min()) / np.ptp(voxels)).T):
        file = Dataset()
        file.update({**shared, "SOPClassUID": uid.MRImageStorage, "SOPInstanceUID": uid.generate_uid()})
        file.Modality, file.PixelSpacing = "MR", spacing[1::-1].round(6).tolist()
        file.ImageOrientationPatient = (lps[:3, :2] / spacing[:2]).T.ravel().round(6).tolist()
        file.ImagePositionPatient = (lps @ [0, 0, number, 1])[:3].round(6).tolist()
        file.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)


class Keep(Operator):
    def setup(self, spec):
        spec.input("pred")

    def compute(self, op_input, op_output, context):
        self.pred = op_input.receive("pred")


def with_deploy(export, series):
    class Segment(Application):
        def compose(self):
            loader = DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=series, name="loader")
            selector = DICOMSeriesSelectorOperator(self, name="selector")
            stacker = DICOMSeriesToVolumeOperator(self, name="stacker")
            bundle = MonaiBundleInferenceOperator(
                self,
                app_context=AppContext({}),
                input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
                output_mapping=[IOMapping("pred", Image, IOType.IN_MEMORY)],
                bundle_path=export,
                name="bundle",
            )
            self.keep = Keep(self, name="keep")
            self.add_flow(loader, selector, {("dicom_study_list", "dicom_study_list")})
            self.add_flow(selector, stacker, {("study_selected_series_list", "study_selected_series_list")})
            self.add_flow(stacker, bundle, {("image", "image")})
            self.add_flow(bundle, self.keep, {("pred", "pred")})

    application = Segment(sys.argv[:1])
    application.run()
    pred = application.keep.pred
    return in_ras(nibabel.Nifti1Image(pred.asnumpy().T, np.asarray(pred.metadata()["nifti_affine_transform"])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("export", "scan", "expected"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    expected, worst = in_ras(nibabel.load(arguments.expected)), 1.0
    with tempfile.TemporaryDirectory() as series:
        write_series(arguments.scan, Path(series))
        results = {"MONAI Label": with_label(arguments.export, arguments.scan)}
        results["MONAI Deploy"] = with_deploy(arguments.export, Path(series))
    for tool, found in results.items():
        for value in np.unique(expected)[1:]:
            ours, theirs = expected == value, found == value
            dice = 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())
            print(f"{tool}, label {value}: Dice {dice:.4f} over {ours.sum()} voxels")
            worst = min(worst, dice)
    sys.exit(int(worst < 0.995 or not expected.any()))


if __name__ == "__main__":
    main()
