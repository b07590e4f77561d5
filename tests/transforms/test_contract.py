"""One contract for every degradation transform."""

import json
import pickle
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from monai.data import CacheDataset, MetaTensor, decollate_batch, list_data_collate
from monai.transforms import Compose
from torch.utils._python_dispatch import TorchDispatchMode

from monai_ext import transforms as T
from monai_ext.datasets.synthetic.phantoms import make_phantom
from monai_ext.degradation import separable
from monai_ext.errors import DataError, SettingError
from monai_ext.transforms.effects import RandEffectsd
from tests.support.gpus import Gpus
from tests.support.images import make_image
from tests.support.processes import environment, skip_unless_simulated

CLASSES = [c for c in map(vars(T).get, T.__all__) if issubclass(c, T.RandDegradationd) and c is not T.RandDegradationd]
CASES = [
    (kind, axes, {}) for kind in CLASSES for axes in kind.spatial_dims if (kind, axes) != (T.RandCTThickSlicesd, 2)
]
CASES += [
    (T.RandRealESRGANd, 2, {"scale": (1, 3), "sharpen": True, "resize_back": True, "resize_target": True, "prob": 0.8}),
    (T.RandRealESRGANd, 2, {"scale": 2, "preset": "mild", "jpeg_mode": "diffjpeg"}),
]
EFFECTS = [kind for kind in CLASSES if getattr(kind, "effect", None)]


class Subject:
    def __init__(self, kind, axes, options):
        self.kind, self.axes, self.options = kind, axes, options

    def make(self, seed=0, **more):
        chance = {"effect_prob": 0.9} if issubclass(self.kind, RandEffectsd) and not self.kind.effect else {}
        return self.kind("image", **{**chance, **self.options, **more}).set_random_state(seed)

    def image(self, seed=0, channels=3, sides=(37, 50, 9)):
        count = sides[2] if self.axes == 3 else 2
        frames = [make_image(channels, *sides[:2], seed=100 * seed + frame) for frame in range(count)]
        return (
            torch.stack(frames)
            if len(self.kind.layout) == 2
            else torch.stack(frames, -1)
            if self.axes == 3
            else frames[0]
        )

    def samples(self, count):
        affines = [
            torch.diag(torch.tensor([0.7, 0.9, 1.5 + i / 9, 1]))[[i % 3, (i + 1) % 3, (i + 2) % 3, 3]]
            for i in range(count)
        ]
        return [{"image": MetaTensor(self.image(i), affine, {"id": i}), "other": i} for i, affine in enumerate(affines)]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}d-{len(case[2])}")
def subject(request):
    return Subject(*request.param)


def nearly_equal(first, second):
    """JPEG and rounding to 8 bits magnify a last-bit difference in a few blocks."""
    assert first.shape == second.shape and ((first - second).abs() > 1e-4).float().mean() < 0.2
    assert (first - second).abs().mean() < 2e-3


def test_a_batch_equals_its_samples(subject, monkeypatch):
    monkeypatch.setattr(separable, "TOLERANCE", 1e-9)  # which only the CPU's form of the chain uses
    samples, alone = subject.samples(6), subject.make(target_key="clean")
    expected = [alone(sample) for sample in samples]
    batch = subject.make(target_key="clean").batch(list_data_collate(samples))
    for ours, theirs in zip(decollate_batch(batch), expected, strict=True):
        assert ours["degradation"] == theirs["degradation"] and torch.equal(
            ours["image"].affine, theirs["image"].affine
        )
        assert torch.equal(ours["image"], theirs["image"]) and torch.equal(ours["clean"], theirs["clean"])
    assert len({sample["degradation"] for sample in expected}) > 3
    as_on_accelerators = subject.make(target_key="clean")
    as_on_accelerators.batch_on_cpu = True
    together = as_on_accelerators.batch(list_data_collate(samples))
    nearly_equal(together["image"], batch["image"])
    nearly_equal(together["clean"], batch["clean"])


def test_seeds_alone_decide_a_sample(subject):
    samples = subject.samples(3)
    whole = subject.make(1).batch(list_data_collate(samples), seeds=[7, 2**62, 9])
    part = subject.make(2).batch(list_data_collate(samples[1:]), seeds=[2**62, 9])
    assert torch.equal(whole["image"].as_tensor()[1:], part["image"].as_tensor())


def test_replay_pickle_and_no_side_effects(subject):
    (sample,), transform = subject.samples(1), subject.make(1)
    before, twin = sample["image"].clone(), pickle.loads(pickle.dumps(transform))
    states = torch.get_rng_state().tolist(), np.random.get_state()[1:3], random.getstate()
    with torch.autocast("cpu"):
        result = transform(sample)
    assert repr(states) == repr((torch.get_rng_state().tolist(), np.random.get_state()[1:3], random.getstate()))
    assert torch.equal(sample["image"], before) and set(sample) == {"image", "other"} and result["other"] == 0
    assert isinstance(result["image"], MetaTensor) and result["image"].meta["id"] == 0
    assert result["image"].shape != before.shape or not torch.equal(result["image"], before)
    params = json.loads(result["degradation"])[-1]["params"]
    assert params == transform.recorded(result)
    assert torch.equal(subject.make(99).apply(sample, params)["image"], result["image"])
    assert torch.equal(twin(sample)["image"], result["image"])
    result["image"].zero_()
    assert torch.equal(sample["image"], before) and torch.equal(sample["image"].affine, before.affine)


def test_a_cache_does_not_freeze_it(subject):
    dataset = CacheDataset(subject.samples(1), Compose([subject.make()]).set_random_state(0), progress=False)
    assert len({dataset[0]["image"].numpy().tobytes() for _ in range(5)}) > 1


@pytest.mark.parametrize(("channels", "sides"), [(1, (1, 1, 1)), (2, (3, 17, 2)), (4, (130, 5, 1))])
def test_any_channels_and_size(subject, channels, sides):
    image, transform = subject.image(0, channels, sides), subject.make()
    for transform.batch_on_cpu in (False, True):
        result = transform.batch({"image": torch.stack([image] * 4)})["image"]
        assert result.isfinite().all() and result.shape[1:-2] == image.shape[:-2]


def test_any_type_and_strides(subject):
    image = subject.image()
    ranged = {"hu_per_unit": 1.0} if issubclass(subject.kind, T.RandCTDegradationd) else {}
    expected = subject.make(1)({"image": image})["image"]
    backwards = image.flip(-1).numpy().astype(">f8")[..., ::-1]
    assert np.array_equal(subject.make(1)({"image": backwards})["image"], expected)
    assert torch.equal(subject.make(1)({"image": image.mT.contiguous().mT})["image"], expected)
    assert subject.make(1)({"image": image.half()})["image"].dtype == torch.float16
    for dtype, top in ((torch.uint8, 255), (torch.uint16, 65535)):
        options = {"hu_per_unit": 1 / top} if ranged else {}
        nearly_equal(subject.make(1, **options)({"image": (image * top).round().to(dtype)})["image"] / top, expected)


def test_nothing_is_clipped_silently(subject):
    image = subject.image() * 2000 - 1000
    if subject.kind.spatial_dims == (2, 3):
        assert subject.make(1)({"image": image})["image"].abs().max() > 300
        return
    with pytest.raises(DataError, match="value_range"):
        subject.make(1)({"image": image})
    expected = subject.make(1)({"image": subject.image()})["image"]
    nearly_equal(subject.make(1, value_range=(-1000, 1000))({"image": image})["image"] / 2000 + 0.5, expected)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__.split(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def test_an_accelerator_gets_batched_work_and_is_never_read(subject):
    """Meta tensors have no values, so any wait for one raises."""
    image, transform = subject.image(), subject.make(target_key="clean")
    with Operations() as seen:
        result = transform.batch({"image": torch.empty(64, *image.shape, device="meta")})
    assert result["image"].is_meta and result["image"].shape[1:] == transform({"image": image})["image"].shape
    assert sum(seen.counts[name] for name in ("mm", "bmm", "_fft_r2c")) < 64


def test_a_clean_target_is_not_replaced_by_a_degraded_one(subject):
    degraded = subject.make(target_key="clean")({"image": subject.image()})
    with pytest.raises(DataError, match="only to the first"):
        subject.make(target_key="clean")(degraded)


def test_axes_are_never_guessed(subject):
    with pytest.raises(DataError, match=r"t\.batch"):
        subject.make()({"image": subject.image()[None, None]})
    assert subject.make(allow_missing_keys=True)({"other": 1}) == {"other": 1}
    for options in ({"prob": 2}, {"target_key": "image"}, {"severity": 6, "scale": -1}):
        with pytest.raises((SettingError, TypeError)):
            subject.make(**options)


@pytest.mark.parametrize("kind", EFFECTS, ids=lambda kind: kind.__name__)
def test_damage_grows_with_severity(kind):
    image = make_image() if kind.spatial_dims == (2,) else torch.tensor(make_phantom(0, (64, 64, 64))[0])[None]
    errors = []
    for severity in range(1, 6):
        transform = kind("image", severity=severity).set_random_state(0)
        errors.append(sum((transform({"image": image})["image"] - image).std() for _ in range(8)))
    assert errors[0] > 0 and errors == sorted(set(errors))


def test_on_a_simulated_gpu():
    command = [sys.executable, *Gpus(1).command("pytest"), __file__, "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    skip_unless_simulated(done.stderr)
    assert done.returncode == 0 and " passed" in done.stdout and "skipped" not in done.stdout, done.stdout


@pytest.mark.gpu
def test_cuda_never_synchronizes_and_replays(subject):
    batch, transform = {"image": torch.stack([subject.image(i) for i in range(4)]).cuda()}, subject.make()
    first = transform.batch(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = transform.apply_batch(batch, transform.recorded(first))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first["image"], again["image"])
    on_cpu = transform.apply_batch({"image": batch["image"].cpu()}, transform.recorded(first))["image"]
    if "seed" not in "".join(first["degradation"]):  # noise differs between kinds of device
        nearly_equal(first["image"].cpu(), on_cpu)
