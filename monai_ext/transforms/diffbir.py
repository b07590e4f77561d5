"""Real-ESRGAN degradation in DiffBIR's calling convention."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.transforms import Transform

from monai_ext.degradation import RealESRGANRecipe, make_kernels, real_esrgan
from monai_ext.degradation.batches import full_precision
from monai_ext.degradation.pool import PairPool, join_items, split_items
from monai_ext.degradation.ranges import Drawn
from monai_ext.degradation.recipes import KERNEL_SIZE
from monai_ext.errors import DataError
from monai_ext.transforms.arguments import inherit_args
from monai_ext.transforms.degradation import as_tensor, refuse_channels_last
from monai_ext.transforms.draws import GloballyRandomizable
from monai_ext.transforms.value_range import UnitScale, ValueRange, check_value_range

KERNEL_KEYS = ("kernel1", "kernel2", "sinc_kernel")


class BatchTransform(Transform):
    """A transform of a whole collated batch."""

    def __call__(self, data: Any) -> Any:
        raise NotImplementedError


class IdentityBatchTransform(BatchTransform):
    """Returns its batch."""

    def __call__(self, data: Any) -> Any:
        return data


@inherit_args(RealESRGANRecipe)
class RandRealESRGANKernelsd(GloballyRandomizable, Transform):
    """Adds `kernel1`, `kernel2` and `sinc_kernel`, each (21, 21), to a sample, for `RealESRGANBatchTransform`."""

    def __init__(
        self,
        preset: str = "x4plus",
        first: Mapping[str, Any] | None = None,
        second: Mapping[str, Any] | None = None,
        final_sinc_prob: float = 0.8,
    ) -> None:
        self.recipe = RealESRGANRecipe(preset=preset, first=first, second=second, final_sinc_prob=final_sinc_prob)
        self.unseed()

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        recipe = self.recipe
        rng = self.generator()
        params = [recipe.first.draw_kernel(rng), recipe.second.draw_kernel(rng), recipe.draw_final_sinc(rng)]
        return {**data, **dict(zip(KERNEL_KEYS, make_kernels(params, KERNEL_SIZE), strict=True))}


class RealESRGANBatchTransform(GloballyRandomizable, BatchTransform):
    """DiffBIR's batch transform, with every choice drawn for each sample.

    It takes `hq` (batch, channels, rows, columns) in 0..1 and the three kernels (batch, k, k); a kernel that is missing
    is drawn. It returns `jpg`, the target in -1..1, and `hint`, the degraded image in 0..1, both (batch, rows,
    columns, channels). `txt`, and any other entry with one value per sample, follows its image through the pool.

    The pool is part of the trainer's checkpoints. The defaults are the published x4plus settings.

    Args:
        use_sharpener: apply the unsharp mask to the target first.
        resize_hq: take the target down by `stage2_scale` and up again.
        queue_size: the pairs in the pool; any number, 0 for none.
        resize_prob, resize_prob2: the weights of enlarging, reducing and keeping the size, in stages one and two.
        resize_range, resize_range2: (low, high) of the factor of that resize, from 0.01 to 8.
        gray_noise_prob, gray_noise_prob2: the chance that the noise is the same in all channels.
        gaussian_noise_prob, gaussian_noise_prob2: the chance of Gaussian noise; otherwise it is Poisson noise.
        noise_range, noise_range2: (low, high) of the Gaussian noise's standard deviation, in 255ths.
        poisson_scale_range, poisson_scale_range2: (low, high) of the factor on the Poisson noise.
        jpeg_range, jpeg_range2: (low, high) of the JPEG quality, from 1 to 100.
        second_blur_prob: the chance of `kernel2`.
        stage2_scale: a number or a range, from 1 to 64; the degraded image is reduced by it, and enlarged again.
        jpeg_mode: "libjpeg", or "diffjpeg" to reproduce Real-ESRGAN's DiffJPEG.
        value_range: of `hq`: (low, high); "image" for each image's own; by default 0..1, or all of uint8 or uint16.
    """

    def __init__(
        self,
        use_sharpener: bool = False,
        resize_hq: bool = False,
        queue_size: int = 180,
        resize_prob: Sequence[float] = (0.2, 0.7, 0.1),
        resize_range: Sequence[float] = (0.15, 1.5),
        gray_noise_prob: float = 0.4,
        gaussian_noise_prob: float = 0.5,
        noise_range: Sequence[float] = (1, 30),
        poisson_scale_range: Sequence[float] = (0.05, 3),
        jpeg_range: Sequence[float] = (30, 95),
        second_blur_prob: float = 0.8,
        stage2_scale: Drawn = 4,
        resize_prob2: Sequence[float] = (0.3, 0.4, 0.3),
        resize_range2: Sequence[float] = (0.3, 1.2),
        gray_noise_prob2: float = 0.4,
        gaussian_noise_prob2: float = 0.5,
        noise_range2: Sequence[float] = (1, 25),
        poisson_scale_range2: Sequence[float] = (0.05, 2.5),
        jpeg_range2: Sequence[float] = (30, 95),
        *,
        jpeg_mode: str = "libjpeg",
        value_range: ValueRange = None,
    ) -> None:
        both = {
            "blur_prob": (1.0, second_blur_prob),
            "resize_prob": (resize_prob, resize_prob2),
            "resize_range": (resize_range, resize_range2),
            "gray_noise_prob": (gray_noise_prob, gray_noise_prob2),
            "gaussian_noise_prob": (gaussian_noise_prob, gaussian_noise_prob2),
            "noise_range": (noise_range, noise_range2),
            "poisson_scale_range": (poisson_scale_range, poisson_scale_range2),
            "jpeg_range": (jpeg_range, jpeg_range2),
        }
        first, second = ({name: pair[stage] for name, pair in both.items()} for stage in (0, 1))
        options: dict[str, Any] = {"jpeg_mode": jpeg_mode, "resize_back": True, "resize_target": resize_hq}
        self.recipe = RealESRGANRecipe(stage2_scale, use_sharpener, "x4plus", first, second, **options)
        self.value_range = check_value_range(value_range)
        self.pool = PairPool(queue_size)
        self.unseed()

    def state_dict(self) -> dict[str, Any]:
        generator: Any = self.own_generator().get_state()
        return {"pool": self.pool.state_dict(), "generator": [generator[1].tolist(), *generator[2:]]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pool.load_state_dict(state["pool"])
        key, position, has_gauss, gauss = state["generator"]
        self.R.set_state(("MT19937", np.array(key, np.uint32), position, has_gauss, gauss))

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if getattr(data.get("hq"), "ndim", None) != 4:
            shape = getattr(data.get("hq"), "shape", None)
            raise DataError(f"The batch needs 'hq' as (batch, channels, rows, columns), got {shape}.")
        images = as_tensor(data["hq"])
        rng = self.generator()
        refuse_channels_last("hq", images.shape[1:])
        kernels = [as_tensor(data[key]).float() if key in data else None for key in KERNEL_KEYS]
        if wrong := [key for key in KERNEL_KEYS if key in data and data[key].shape[:-2] != images.shape[:1]]:
            raise DataError(f"{', '.join(wrong)} must be ({len(images)}, k, k): one kernel for each image.")
        items, shared = split_items({k: v for k, v in data.items() if k not in ("hq", *KERNEL_KEYS)}, len(images))
        count = 1 if images.is_cpu else len(images)
        with full_precision(images.device):
            for start in range(0, len(images), count):
                span = slice(start, start + count)
                clean = UnitScale(images[span].float().contiguous(), images.dtype, self.value_range, "'hq'").images
                params = [self.recipe.draw(rng) for _ in range(count)]
                degraded, target = real_esrgan(clean, params, [k if k is None else k[span] for k in kernels])
                for item, hint, jpg in zip(items[span], degraded, target, strict=True):
                    item |= {"hint": hint if count == 1 else hint.clone(), "jpg": jpg.mul(2).sub_(1)}
            batch = join_items(self.pool.exchange(items, rng))
        return {**shared, **batch, **{key: batch[key].permute(0, 2, 3, 1).contiguous() for key in ("jpg", "hint")}}
