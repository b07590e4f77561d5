import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedTrainer
from monai.transforms import OneOf, RandFlipd, SpatialPadd
from scipy import ndimage

from monai_ext import transforms as T
from monai_ext.data import KeyedLoader
from monai_ext.errors import DataError, SettingError
from tests.support import toy
from tests.support.images import make_image
from tests.support.processes import launch

QUIET = {"noise_range": 0, "poisson_scale_range": 0, "jpeg_range": 100}
SMOOTHING = [
    (T.RandRealESRGANd("image", 3, first=QUIET, second=QUIET), (101, 122)),
    (T.RandImageEffectsd("image", 1, effects=["blur", "low_resolution", "ringing"]), (101, 122)),
    (T.RandMRIDegradationd("image", 1, effects=["blur", "thick_slices", "gibbs", "motion"]), (61, 62, 63)),
    (T.RandCTDegradationd("image", 1, effects=["blur", "thick_slices"]), (61, 62, 63)),
]


@pytest.mark.parametrize(("transform", "shape"), SMOOTHING)
def test_nothing_shifts_in_space_and_no_border_darkens(transform, shape):
    center = np.array([33.3, 27.6, 30.2])[: len(shape)]
    blob = np.exp(-np.square(np.indices(shape).T - center).sum(-1).T / 72)
    affine = torch.tensor([[0, -0.8, 0, 5], [1.1, 0, 0, 6], [0, 0, 1, 7], [0, 0, 0, 1]], dtype=torch.float64)

    def in_space(image):
        voxel = ndimage.center_of_mass(np.maximum(image[0].numpy() - 0.12, 0))
        return (image.affine.numpy() @ [*voxel, *[0] * (3 - len(shape)), 1])[:3]

    image = MetaTensor(0.1 + 0.8 * blob[None], affine=affine)
    transform.set_random_state(0)
    shifts = [in_space(transform({"image": image})["image"]) - in_space(image) for _ in range(16)]
    assert abs(np.mean(shifts, axis=0)).max() < 0.15
    assert all((transform({"image": torch.full((1, *shape), 0.6)})["image"] - 0.6).abs().max() < 1e-5 for _ in range(4))


def test_a_clip_shares_its_draw_and_gets_fresh_noise():
    clip = {"image": make_image().expand(3, -1, -1, -1)}
    still = T.RandClipRealESRGANd("image", 2, first=QUIET, second=QUIET).set_random_state(0)(clip)["image"]
    assert still.shape == (3, 3, 24, 32) and torch.equal(still[0], still[2])
    for seed in range(4):
        noisy = T.RandClipRealESRGANd("image", 2).set_random_state(seed)(clip)["image"]
        assert not torch.equal(noisy[0], noisy[2])


def test_several_keys_and_transforms():
    sample = {"a": make_image(), "b": make_image(), "label": make_image()}
    blur, noise = T.RandImageBlurd(["a", "b"]), T.RandPixelNoised(["a", "b"])
    blurred = blur(sample)
    noisy = noise(blurred)
    assert torch.equal(blurred["a"], blurred["b"]) and not torch.equal(noisy["a"], noisy["b"])
    assert noisy["label"] is sample["label"]
    assert torch.equal(noise.apply(blur.apply(sample, blur.recorded(noisy)), noise.recorded(noisy))["b"], noisy["b"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: T.RandRealESRGANd("image", 0.5), "scale"),
        (lambda: T.RandRealESRGANd("image", first={"jpeg_range": (0, 50)}), "jpeg_range"),
        (lambda: T.RandRealESRGANd("image", second={"noise": 1}), "noise_range"),
        (lambda: T.RandRealESRGANd("image", prob=0.5), "resize_back"),
        (lambda: T.RandJPEGd("image", quality=(90, 10)), "low, high"),
        (lambda: T.RandJPEGd("image", quality=50, severity=2), "not both"),
        (lambda: T.RandJPEGd("image", qualty=50), "qualty.*quality, mode"),
        (lambda: T.RandJPEGd("image", quality=(30, 95), severity=2), "not both"),
        (lambda: T.RandJPEGd("image", effects=["blur"]), "no argument effects.*quality, mode"),
        (lambda: T.RandJPEGd("image", value_range="auto"), "'image'"),
        (lambda: T.RandMRIDegradationd("image", effects=["ghost"]), "ghosting"),
        (lambda: T.RandMRIDegradationd("image", sigma=1), "effects="),
        (lambda: T.RandCTDegradationd("image", 1.5), "effect_prob"),
        (lambda: T.RandCTNoised("image", dose=0), "dose"),
        (lambda: T.RandMotiond("image", spacing=(1, 0, 1)), "spacing"),
        (lambda: T.RealESRGANBatchTransform(resize_prob=(1, 1)), "3 weights"),
    ],
)
def test_bad_settings_fail_in_the_constructor(build, message):
    with pytest.raises(SettingError, match=message):
        build()


def test_nan_and_mixed_scales_are_refused():
    with pytest.raises(DataError, match="NaN"):
        T.RandGibbsRingingd("image")({"image": torch.full((1, 4, 4), torch.nan)})
    with pytest.raises(DataError, match="resize_back"):
        T.RandRealESRGANd("image", (1, 4)).set_random_state(0).batch({"image": torch.rand(4, 1, 32, 32)})


def test_one_of_collates_without_records():
    either = OneOf([T.RandGhostingd("image", record=False), RandFlipd("image")]).set_random_state(0)
    samples = Dataset([{"image": MetaTensor(make_image())}] * 8, either)
    assert set(next(iter(DataLoader(samples, batch_size=8)))) == {"image"}


def test_only_the_target_of_a_resize_stays_invertible():
    pad = SpatialPadd("image", (64, 64))
    pair = T.RandRealESRGANd("image", target_key="label")(pad({"image": make_image()}))
    assert not pair["image"].applied_operations and torch.equal(
        pad.inverse({"image": pair["label"]})["image"], make_image()
    )


def test_an_empty_image_gains_no_signal():
    assert not T.RandMRIDegradationd("image", 1)({"image": torch.zeros(1, 9, 9, 9)})["image"].any()
    flat = torch.full((1, 9, 9), 1e-4)
    assert torch.equal(T.RandPixelNoised("image", value_range="image")({"image": flat})["image"], flat)


def test_prepare_batch_for_a_stock_engine():
    net, clean = toy.network(), [{"image": make_image(1, 16, 16, seed)} for seed in range(4)]
    degrade, optimizer = (
        T.RandPixelNoised("image", sigma=20, target_key="label"),
        torch.optim.SGD(net.parameters(), 0.1),
    )
    engine = SupervisedTrainer(
        "cpu",
        1,
        DataLoader(clean, batch_size=4),
        net,
        optimizer,
        torch.nn.L1Loss(),
        prepare_batch=degrade.prepare_batch,
    )
    engine.run()
    last = engine.state.output[3]
    assert torch.equal(last["label"], clean[3]["image"]) and 0.06 < (last["image"] - last["label"]).std() < 0.1


def train_degraded():
    return toy.train(loader=KeyedLoader(toy.items(), 5), batch_transform=T.RandMRIDegradationd("image", 1))


def test_degradation_in_our_trainer_does_not_depend_on_the_ranks():
    torch.testing.assert_close(launch(3, train_degraded).ok().results[0], train_degraded())
    assert not torch.allclose(train_degraded(), toy.train(loader=KeyedLoader(toy.items(), 5)))
