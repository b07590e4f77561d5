"""Degradation in a loop that is not ours."""

import copy

import numpy as np
import pytest
import torch
from monai.transforms import Compose
from monai.utils import set_determinism

from monai_ext import transforms as T
from monai_ext.errors import DataError
from tests.support.images import make_image
from tests.support.processes import launch


class Noisy(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform({"image": torch.full((3, 8, 8), 0.5)})["image"]


def noise():
    return T.RandRealESRGANd("image", scale=1)


def draws_of_two_epochs(transform):
    loader = torch.utils.data.DataLoader(Noisy(transform), num_workers=2)
    return [image.numpy().tobytes() for _ in range(2) for image in loader]


def count_distinct_draws():
    counts = [len(set(draws_of_two_epochs(one))) for one in (noise(), Compose([Compose([noise()])]))]
    repeats = []
    for _ in range(2):
        set_determinism(3)
        transform = Compose([noise()])
        Noisy(transform)[0]  # a look at the data, before training
        repeats.append(draws_of_two_epochs(transform))
    seeded = draws_of_two_epochs(Compose([noise()]).set_random_state(1))
    return [*counts, len(set(repeats[0])), repeats[0] == repeats[1], seeded[:4] == seeded[4:]]


def test_torchs_own_loader_gets_new_draws_in_each_worker_and_epoch_unless_a_seed_is_given():
    assert launch(1, count_distinct_draws).ok().results == [[8, 8, 8, True, True]]


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (noise, "image"),
        (T.RandRealESRGANKernelsd, "kernel1"),
        (lambda: T.RealESRGANBatchTransform(queue_size=0), "hint"),
    ],
)
def test_an_unseeded_transform_follows_the_global_seed_and_a_seeded_one_does_not(make, key):
    def result(transform, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return transform({"image": make_image(3, 32, 32), "hq": make_image(3, 32, 32)[None]})[key]

    transform, seeded = make(), [make().set_random_state(5), make()]
    seeded[1].R.seed(5)
    assert torch.equal(result(transform, 1), result(transform, 1)) and torch.equal(
        result(make(), 1), result(transform, 1)
    )
    assert not torch.equal(result(transform, 1), result(transform, 2))
    assert torch.equal(result(seeded[0], 1), result(seeded[1], 2))


def test_the_state_of_an_unseeded_batch_transform_is_enough_to_go_on():
    first, second, batch = (
        T.RealESRGANBatchTransform(),
        T.RealESRGANBatchTransform(),
        {"hq": make_image(3, 32, 32)[None]},
    )
    first(batch)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    ours, theirs = first(batch), second(batch)
    assert torch.equal(ours["hint"], theirs["hint"]) and ours["hint"].is_contiguous() and ours["jpg"].is_contiguous()


def test_channels_last_are_refused():
    with pytest.raises(DataError, match="channels first"):
        T.RealESRGANBatchTransform()({"hq": torch.rand(2, 32, 32, 3)})
    with pytest.raises(DataError, match="channels first"):
        noise()({"image": np.zeros((32, 32, 3), np.uint8)})
