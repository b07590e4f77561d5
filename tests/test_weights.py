import pytest
import torch

from monai_ext.engines import load_weights, save_weights
from monai_ext.errors import DataError
from tests.support import toy


def blank():
    net = toy.network()
    torch.nn.utils.vector_to_parameters(torch.zeros(len(toy.weights(net))), net.parameters())
    return net


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("under", [None, "model"])
def test_prefixed_weights_load(tmp_path, prefix, under):
    state = {prefix + key: value for key, value in toy.network().state_dict().items()}
    torch.save({under: state} if under else state, tmp_path / "w.pt")
    assert torch.equal(toy.weights(load_weights(blank(), tmp_path / "w.pt")), toy.weights(toy.network()))


def test_saved_weights_have_no_prefixes(tmp_path):
    save_weights(torch.compile(torch.nn.DataParallel(toy.network()), backend="eager"), tmp_path / "w.pt")
    assert list(torch.load(tmp_path / "w.pt", weights_only=True)) == list(toy.network().state_dict())


def test_fine_tuning_loads_what_fits_but_not_nothing(tmp_path, caplog):
    save_weights(toy.network(), tmp_path / "w.pt")
    wider = blank()
    wider[-1] = torch.nn.Conv2d(8, 5, 1)
    with pytest.raises(DataError, match="2 of its 4"):
        load_weights(wider, tmp_path / "w.pt")
    load_weights(wider, tmp_path / "w.pt", strict=False)
    assert torch.equal(wider[0].weight, toy.network()[0].weight) and "3.weight" in caplog.text
    with pytest.raises(DataError, match="0 of its 2"):
        load_weights(torch.nn.Linear(2, 2), tmp_path / "w.pt", strict=False)


def test_a_pickled_object_is_not_loaded(tmp_path):
    torch.save(toy.network(), tmp_path / "w.pt")
    with pytest.raises(DataError, match="more than tensors"):
        load_weights(blank(), tmp_path / "w.pt")
