import inspect

import pytest
import torch
from ignite.engine import Events
from monai.data import Dataset, MetaTensor, list_data_collate

from monai_ext import transforms as T
from monai_ext.data import KeyedLoader
from monai_ext.errors import DataError
from tests.support import toy
from tests.support.images import make_image


def numbered(numbers, side=24):
    """Flat images whose brightness tells their number."""
    kernels = T.RandRealESRGANKernelsd().set_random_state(0)
    samples = [
        {"hq": torch.full((3, side, side), n / 100), "txt": f"n{n}", "info": {"number": n}, "box": [n, -n]}
        for n in numbers
    ]
    return {**list_data_collate([kernels(sample) for sample in samples]), "epoch": 3}


def test_arguments_stand_in_diffbirs_order():
    stage = "resize_prob resize_range gray_noise_prob gaussian_noise_prob noise_range poisson_scale_range jpeg_range"
    expected = ["use_sharpener", "resize_hq", "queue_size", *stage.split(), "second_blur_prob", "stage2_scale"]
    expected += [f"{name}2" for name in stage.split()]
    assert list(inspect.signature(T.RealESRGANBatchTransform).parameters)[:19] == expected
    batch = object()
    assert T.IdentityBatchTransform()(batch) is batch and isinstance(T.RealESRGANBatchTransform(), T.BatchTransform)


def test_everything_follows_its_image_through_the_pool():
    transform, returned, count = T.RealESRGANBatchTransform(queue_size=7).set_random_state(0), [], 0
    for size, side in [(3, 24)] * 5 + [(2, 24), (9, 24), (2, 16), (3, 16), (3, 24), (3, 16)]:
        result = transform(numbered(range(count, count + size), side))
        numbers, count = result["info"]["number"].tolist(), count + size
        assert result["jpg"].shape == result["hint"].shape == (size, side, side, 3) and result["epoch"] == 3
        assert result["txt"] == [f"n{n}" for n in numbers] and (-result["box"][1]).tolist() == numbers
        assert ((result["jpg"][:, 0, 0, 0] + 1) * 50).round().tolist() == numbers and "kernel1" not in result
        returned.append(numbers)
    assert returned[:2] == [[0, 1, 2], [3, 4, 5]] and max(returned[3]) < 9 and len(transform.pool.items) == 7
    late = [number for numbers in returned[3:7] for number in numbers]
    assert len(set(late)) == len(late)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64])
def test_ranges_hold_with_every_option_on(channels, dtype):
    hq = torch.stack(
        [(make_image(channels, 21, 30, seed) > 0.5) * (255 if dtype == torch.uint8 else 1) for seed in range(3)]
    )
    transform = T.RealESRGANBatchTransform(True, True, 4, stage2_scale=(1, 4), jpeg_range=(100, 100))
    result = transform({"hq": hq.to(dtype)})
    assert result["jpg"].min() == -1 and result["jpg"].max() == 1 and result["hint"].shape == (3, 21, 30, channels)
    assert result["hint"].min() >= 0 and result["hint"].max() <= 1
    assert (
        transform({"hq": hq.to("meta", dtype), "kernel1": torch.rand(3, 21, 21)})["hint"].shape == result["hint"].shape
    )


@pytest.mark.parametrize("size", [2, 3])
def test_nested_entries_follow_too(size):
    def batch(numbers):
        entries = [
            {"tags": [f"a{n}", f"b{n}"], "meta": {"id": n, "boxes": [[n, 0], [1, n]]}, "mask": MetaTensor([[n]])}
            for n in numbers
        ]
        return {**list_data_collate(entries), "hq": torch.zeros(size, 1, 8, 8)}

    transform = T.RealESRGANBatchTransform(queue_size=size)
    transform(batch(range(size)))
    result = transform(batch(range(size, 2 * size)))
    numbers = result["mask"].ravel().int().tolist()
    assert sorted(numbers) == list(range(size)) and type(result["mask"]) is torch.Tensor
    assert result["tags"][1] == [f"b{n}" for n in numbers]
    assert result["meta"]["id"].tolist() == result["meta"]["boxes"][1][1].tolist() == numbers


def test_the_given_kernels_are_used_and_other_ranges_refused():
    batch = {**numbered([50]), "sinc_kernel": torch.zeros(1, 21, 21)}
    assert T.RealESRGANBatchTransform()(batch)["hint"].max() < 0.02
    with pytest.raises(DataError, match="value_range"):
        T.RealESRGANBatchTransform()(numbered([120]))


def test_the_pool_is_part_of_the_checkpoint(tmp_path):
    def run(folder, pause):
        data = Dataset(
            [{"hq": make_image(1, 12, 12, seed), "txt": str(seed)} for seed in range(9)], T.RandRealESRGANKernelsd()
        )
        engine = toy.trainer(
            KeyedLoader(data, 3),
            max_epochs=3,
            batch_transform=T.RealESRGANBatchTransform(queue_size=5, stage2_scale=2),
            prepare_batch=lambda batch, *_: (batch["hint"].movedim(3, 1), batch["jpg"].movedim(3, 1)),
            checkpoint_dir=folder,
            checkpoint_interval=1,
        )
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=pause), lambda e: e.interrupt())
        engine.run()
        return toy.weights(engine.module)

    run(tmp_path / "broken", 5)
    assert torch.equal(run(tmp_path / "broken", 99), run(tmp_path / "whole", 99))
