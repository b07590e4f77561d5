import nibabel as nib
import numpy as np


def rewrite(path, change=lambda array: array, affine=None, target=None):
    """Save a NIfTI file again, with other voxels or another affine."""
    image = nib.load(path, mmap=False)
    array = change(np.asarray(image.dataobj))
    nib.save(nib.Nifti1Image(array, image.affine if affine is None else affine, dtype=array.dtype), target or path)
