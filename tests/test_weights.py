import argparse
import collections
import logging

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_ext.engines import load_weights, save_weights
from monai_ext.errors import DataError
from tests.support import toy
from tests.support.formats import damaged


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


def state(prefix="", factor=1):
    return {prefix + key: factor * value for key, value in toy.network().state_dict().items()}


def factor_of(content, path, **options):
    """Which multiple of the toy's weights gets loaded from a file with this content."""
    torch.save(content, path)
    ratios = toy.weights(load_weights(blank(), path, **options)) / toy.weights(toy.network())
    assert ratios.std() < 1e-5
    return round(float(ratios.mean()))


@pytest.mark.parametrize(
    ("content", "key", "factor", "said"),
    [
        ({"params": state()}, None, 1, "under params."),
        ({"params": state(), "params_ema": state("", 2)}, None, 2, "under params_ema. For its other weights, add"),
        ({"params": state(), "params_ema": state("", 2)}, "params", 1, "under params."),
        ({"state_dict": state("model.") | {"loss.vgg.weight": torch.ones(2)}}, None, 1, "model. Not used: loss."),
        ({"state_dict": state("g.") | state("g_ema.", 2)}, "g_ema", 2, "under state_dict.g_ema."),
        ({"state_dict": state("g.") | state("alias.")}, None, 1, "Not used: alias"),
        ({"ema": {"network": state("", 2)}, "network": state()}, None, 1, "--weights_key ema.network"),
        ({"ema": {"network": state("", 2)}, "network": state()}, "ema.network", 2, "under ema.network"),
        ({"generator": state("net.module."), "critic": {"0.weight": torch.ones(3)}}, None, 1, "generator.net.module"),
        ({**state(), "epoch": 3}, None, 1, "Loaded 4 tensors"),
    ],
)
def test_the_weights_are_found_and_the_choice_is_logged(tmp_path, caplog, content, key, factor, said):
    caplog.set_level(logging.INFO)
    assert factor_of(content, tmp_path / "w.pth", key=key) == factor and said in caplog.text


@settings(max_examples=25)
@given(st.lists(st.text("ab0_", min_size=1, max_size=2), max_size=4), st.integers(0, 2), st.booleans())
def test_any_nesting_and_prefix_is_found(tmp_path, names, depth, strict):
    content = state("".join(f"{name}." for name in names[depth:]), 3)
    for name in names[:depth]:
        content = {name: content, "step": torch.tensor(1)}
    assert factor_of(content, tmp_path / "w.pt", strict=strict) == 3


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        ({"state_dict": state("g.") | state("h.", 2)}, None, "state_dict.g, state_dict.h. Choose .* --weights_key"),
        ({"student": state(), "teacher": state("", 2)}, None, "student, teacher. Choose one"),
        ({"params": state()}, "params_ema", "no weights for this network. Use params."),
        (state(), "params", "Leave it unset"),
        ({"params": state() | {"0.bias": torch.ones(5)}}, None, r"0.bias is \(5,\) in the file and \(8,\) in the"),
        ({"params": state() | {"4.bias": torch.ones(5)}}, None, "the network lacks 4.bias"),
        ({"params": {"other.kernel": torch.ones(5)}}, None, "the file lacks 0.weight.*the network lacks other.kernel"),
        ({"epoch": 1}, None, "holds no tensors"),
        ([torch.ones(1)], None, "holds a list"),
    ],
)
def test_a_doubt_or_a_mismatch_is_named(tmp_path, content, key, message):
    with pytest.raises(DataError, match=message):
        factor_of(content, tmp_path / "w.pth", key=key)


def test_fine_tuning_finds_the_place_of_a_backbone(tmp_path, caplog):
    torch.save(state("encoder.") | {"fc.weight": torch.ones(3, 3)}, tmp_path / "w.pt")
    whole = torch.nn.ModuleDict({"backbone": blank(), "head": torch.nn.Conv2d(1, 8, 3)})
    load_weights(whole, tmp_path / "w.pt", strict=False)
    assert torch.equal(toy.weights(whole["backbone"]), toy.weights(toy.network()))
    assert "into the network's backbone" in caplog.text and "afresh: head.weight" in caplog.text
    with pytest.raises(DataError, match="0 of its 6"):
        load_weights(whole, tmp_path / "w.pt")
    with pytest.raises(DataError, match="several parts of this network: left, right"):
        load_weights(torch.nn.ModuleDict({"left": blank(), "right": blank()}), tmp_path / "w.pt", strict=False)


def test_the_networks_own_keys_come_before_a_prefixed_copy(tmp_path, caplog):
    assert factor_of({"state_dict": state() | state("ema.", 2)}, tmp_path / "w.pt", strict=False) == 1
    assert "--weights_key state_dict.ema" in caplog.text


def test_a_layer_that_fits_by_chance_is_taken_only_when_asked_for(tmp_path):
    layer = {key: value for key, value in state("block.").items() if key.startswith("block.0.")}
    torch.save(layer | {"fc.weight": torch.ones(3, 3)}, tmp_path / "w.pt")
    with pytest.raises(DataError, match="0 of its 4"):
        load_weights(blank(), tmp_path / "w.pt", strict=False)
    assert torch.equal(load_weights(blank(), tmp_path / "w.pt", False, "block")[0].weight, layer["block.0.weight"])


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return argparse.Namespace(a=1)

    def set_extra_state(self, state):
        raise AssertionError(f"{state} stands in for the saved object")


def test_an_object_that_was_passed_over_never_reaches_the_network(tmp_path):
    torch.save(WithExtraState(2, 2).state_dict(), tmp_path / "w.pt")
    with pytest.raises(DataError, match="the file lacks _extra_state"):
        load_weights(WithExtraState(2, 2), tmp_path / "w.pt")


class Marker:
    """Leaves a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_objects_beside_the_weights_are_neither_built_nor_in_the_way(tmp_path):
    others = [argparse.Namespace(a=1), np.float32(1), collections.defaultdict(list, a=[1]), Marker(tmp_path / "ran")]
    assert factor_of({"state_dict": state("model.", 2), "hyper_parameters": others}, tmp_path / "w.ckpt") == 2
    assert not (tmp_path / "ran").exists()
    assert "argparse.Namespace" in torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "w.ckpt")


@pytest.mark.parametrize("name", ["model.safetensors", "Poids é.bin"])
def test_safetensors_are_known_by_their_content(tmp_path, name):
    safetensors.torch.save_file({key: value.half() for key, value in state("net.").items()}, tmp_path / name)
    assert torch.equal(toy.weights(load_weights(blank(), tmp_path / name)), toy.weights(toy.network()).half().float())


@given(damaged(safetensors.torch.save(state())))
def test_damaged_safetensors_give_our_error(tmp_path, content):
    (tmp_path / "w.safetensors").write_bytes(content)
    try:
        load_weights(blank(), tmp_path / "w.safetensors")
    except DataError as error:
        assert "w.safetensors" in str(error)


def test_weights_of_a_diverged_training_are_refused(tmp_path):
    network = toy.network()
    name, parameter = next(network.named_parameters())
    parameter.data.view(-1)[0] = torch.nan
    save_weights(network, tmp_path / "w.pt")
    with pytest.raises(DataError, match=f"w.pt hold NaN, in {name}, so"):
        load_weights(blank(), tmp_path / "w.pt")
