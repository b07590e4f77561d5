import io
import os
import shutil

import numpy as np
import pytest
import torch

from monai_ext.errors import WriteError
from monai_ext.io.arrays import mapped, save_array, save_note
from tests.support import bundles

ARRAY = np.arange(600, dtype=np.float32).reshape(2, 20, 15)
DAMAGE = {
    "zeroed values": lambda raw: raw[:256] + bytes(len(raw) - 256),
    "all zeroed": lambda raw: bytes(len(raw)),
    "one bit": lambda raw: raw[:300] + bytes([raw[300] ^ 1]) + raw[301:],
    "shape": lambda raw: raw.replace(b"20, 15", b"15, 20"),
    "order": lambda raw: raw.replace(b"False", b"True "),
    "cut short": lambda raw: raw[:-100],
}


def verified(path, array=ARRAY):
    return mapped({"a": path}, lambda: {"a": array}, verify=True)["a"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_rebuilt(tmp_path, caplog, damage):
    verified(path := tmp_path / "a.npy")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert np.array_equal(verified(path), ARRAY) and str(path) in caplog.text


@pytest.mark.parametrize("array", [ARRAY, ARRAY.T, ARRAY[:0]])
def test_a_file_without_a_checksum_is_rebuilt_quietly_and_once(tmp_path, caplog, array):
    np.save(path := tmp_path / "a.npy", array * 0)
    assert np.array_equal(verified(path, array), array)
    assert np.array_equal(mapped({"a": path}, pytest.fail, verify=True)["a"], array) and not caplog.text


def test_a_users_file_is_plain(tmp_path):
    save_array(tmp_path / "a.npy", ARRAY)
    np.save(numpys := io.BytesIO(), ARRAY)
    assert (tmp_path / "a.npy").read_bytes() == numpys.getvalue()


@pytest.mark.parametrize(("bundle", "pattern"), [("segmentation", "*.image.npy"), ("restoration", "*.values.npy")])
def test_no_bundle_trains_on_a_zeroed_cache(tmp_path, bundle, pattern):
    tiny, cache = bundles.TINY[bundle], tmp_path / "cache"
    data = tiny.write(tmp_path / "data")
    settings = {"cache_dir": str(cache), "max_epochs": 1, "epoch_length": 2, **tiny.settings}
    bundles.run(bundle, "train", data, tmp_path / "a", **settings).ok()
    files = list(cache.glob(pattern))
    for path in files:
        path.write_bytes(DAMAGE["zeroed values"](path.read_bytes()))
    said = bundles.run(bundle, "train", data, tmp_path / "b", **settings).ok().log
    assert files and all(path.name in said for path in files)
    torch.testing.assert_close(*(torch.load(tmp_path / run / "models" / "model.pt") for run in "ab"), rtol=0, atol=0)


@pytest.mark.parametrize("moment", ["mkdir", "replace", "load"])
def test_a_cache_may_be_deleted_at_any_moment(tmp_path, monkeypatch, caplog, moment):
    cache = tmp_path / "cache"
    owner = np if moment == "load" else os
    original = getattr(owner, moment)

    def deleting(*args, **kwargs):
        if moment != "mkdir":
            shutil.rmtree(cache, ignore_errors=True)
        try:
            return original(*args, **kwargs)
        finally:
            shutil.rmtree(cache, ignore_errors=True)

    verified(cache / "a.npy")
    monkeypatch.setattr(owner, moment, deleting)
    save_note(cache / "a.json", {})
    assert np.array_equal(verified(cache / "a.npy"), ARRAY) and not caplog.text


def test_a_cache_that_can_never_be_written_is_an_error(tmp_path):
    (tmp_path / "cache").symlink_to(tmp_path / "nowhere")
    with pytest.raises(WriteError, match="link to nothing"):
        verified(tmp_path / "cache" / "a.npy")
