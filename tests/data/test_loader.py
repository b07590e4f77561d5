import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import CacheDataset, Dataset, ZipDataset

from monai_ext.data import KeyedLoader
from monai_ext.data.fingerprints import fingerprint
from monai_ext.errors import DataError, SettingError
from monai_ext.runtime import World
from monai_ext.seeding import derive_seed
from tests.support import toy


def from_globals(sample):
    return {**sample, "image": sample["image"] + torch.rand(1) + np.random.rand() + random.random()}


def stock_data():
    keys = ["image", "label"]
    steps = [
        T.RandAffined(keys, prob=1.0, rotate_range=0.5, mode=("bilinear", "nearest")),
        T.OneOf([T.RandGaussianNoised("image", 1.0), T.Compose([T.RandAdjustContrastd("image", 1.0)])]),
        T.RandCropByPosNegLabeld(keys, "label", (4, 4), num_samples=2),
        from_globals,
    ]
    return CacheDataset(toy.items(7), T.Compose(steps), progress=False)


class Flipped(torch.utils.data.Dataset):
    def __init__(self, flip):
        self.flip = flip

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.flip(torch.arange(2.0)[None])


def images(loader, passes=2):
    return [batch["image"].as_tensor() for _ in range(passes) for batch in loader]


def test_batches_depend_on_neither_workers_nor_ranks():
    expected = images(KeyedLoader(stock_data(), 5, seed=3, drop_last=True))
    with_workers = images(KeyedLoader(stock_data(), 5, seed=3, num_workers=2, drop_last=True))
    ranks = [images(KeyedLoader(stock_data(), 5, seed=3).bound(World(rank, 3))) for rank in range(3)]
    assert [len(rank[0]) for rank in ranks] == [4, 4, 2]
    for step, batch in enumerate(expected):
        assert torch.equal(batch, with_workers[step])
        assert torch.equal(batch, torch.cat([rank[step] for rank in ranks]))
    assert len({sample.numpy().tobytes() for batch in expected for sample in batch}) == 40
    assert not torch.equal(expected[0], images(KeyedLoader(stock_data(), 5, seed=4))[0])


def test_any_step_can_be_rebuilt_or_sought():
    expected, loader = images(KeyedLoader(stock_data(), 2)), KeyedLoader(stock_data(), 2, num_workers=1)
    assert torch.equal(loader.batch_at(6)["image"], expected[6])
    later = loader.batches_from(5)
    assert all(torch.equal(next(later)["image"], expected[step]) for step in (5, 6))
    for step in (5, 1):
        loader.step = step
        assert torch.equal(next(iter(loader))["image"], expected[step])


@given(st.integers(1, 20), st.integers(1, 9), st.integers(1, 4), st.integers(0, 2**40))
def test_the_stream_is_a_row_of_permutations(length, extra, size, seed):
    loader = KeyedLoader(range(length), size - 1 + extra, seed=seed, drop_last=True)
    stream = [i for s in range(3 * len(loader)) for r in range(size) for i in loader.order.share(s, r, size).indices]
    assert all(sorted(stream[n * length : (n + 1) * length]) == list(range(length)) for n in range(3))


@given(st.integers(1, 20), st.integers(1, 9), st.booleans())
def test_each_iteration_gives_each_case_once(length, batch_size, shuffle):
    loader = KeyedLoader(range(length), batch_size, shuffle)
    for _ in range(3):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(length))


def test_keys_never_change():
    """Saved runs continue from these."""
    assert derive_seed(0, "sample", 0) == 1170510158946665638
    assert KeyedLoader(range(8), 8).share(0).indices == [3, 5, 2, 4, 0, 7, 6, 1]


def test_global_generators_are_left_alone():
    torch.manual_seed(0), np.random.seed(0)
    expected = torch.rand(1), np.random.rand()
    dataset = stock_data()
    torch.manual_seed(0), np.random.seed(0)
    images(KeyedLoader(dataset, 2))
    assert (torch.rand(1), np.random.rand()) == expected


def test_transforms_seeded_alike_stay_in_step_and_others_do_not():
    def flipped(state=None):
        return Flipped(T.RandFlip(0.5, 0).set_random_state(None if state else 0, state))

    pair = ZipDataset([flipped(), flipped()])
    for workers in (0, 1, 0):
        image, label = next(iter(KeyedLoader(pair, 40, num_workers=workers)))
        assert torch.equal(image, label) and 0 < image[:, 0, 0].sum() < 40
        assert torch.equal(image, KeyedLoader(pair, 40).batch_at(0)[0])
    shared = np.random.RandomState(0)
    assert not torch.equal(*KeyedLoader(ZipDataset([flipped(shared), flipped(shared)]), 40).batch_at(0))


def test_a_batch_smaller_than_the_world_is_refused():
    with pytest.raises(SettingError, match="Raise batch_size to at least 3"):
        next(iter(KeyedLoader(toy.items(), 2).bound(World(0, 3))))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_read_error_names_case_and_file(phantoms, workers):
    path = phantoms / "images" / "phantom_002.nii"
    path.write_bytes(path.read_bytes()[:999])
    data = Dataset([{"image": str(path), "name": "second"}], T.LoadImaged("image"))
    with pytest.raises(DataError, match=r"^Cannot load second \(.*phantom_002.nii\)") as caught:
        next(iter(KeyedLoader(data, num_workers=workers)))
    assert "Traceback" not in str(caught.value)


def test_a_moved_data_set_is_the_same_and_a_changed_one_is_not():
    def listing(root, names):
        return fingerprint(Dataset([{"image": f"{root}/{name}/ct.nii"} for name in names]))

    assert listing("/a", "xyz") == listing("/b/c", "xyz")
    assert len({listing("/a", names) for names in ("xyz", "xzy", "xyw", "xy")}) == 4


def test_an_unshuffled_loader_by_itself_gives_each_case_once_in_a_pass():
    loader = KeyedLoader(toy.items(5), 4, shuffle=False)
    for _ in range(2):
        assert [batch["index"].tolist() for batch in loader] == [[0, 1, 2, 3], [4]]
