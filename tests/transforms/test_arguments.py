"""What the transforms' signatures and docstrings show is what they take."""

import inspect
import re

import pytest
from monai.bundle import ConfigParser

from monai_ext import transforms as T

PUBLIC = [getattr(T, name) for name in T.__all__]
CHAINS = [kind for kind in PUBLIC if hasattr(kind, "table")]
EFFECTS = [kind for kind in CHAINS if kind.effect]
SHARED = {"severity": None, "prob": 1.0, "target_key": None, "record": True, "allow_missing_keys": False}


def defaults(kind):
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


@pytest.mark.parametrize("kind", PUBLIC)
def test_no_argument_is_hidden(kind):
    assert not [p for p in inspect.signature(kind).parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


@pytest.mark.parametrize("kind", CHAINS)
def test_the_shared_arguments_come_last_and_all_are_documented_in_order(kind):
    assert list(defaults(kind).items())[-len(SHARED) :] == list(SHARED.items())
    assert ("effects" in defaults(kind)) == (kind.effect is None)
    assert re.findall(r"^    (\w+): ", kind.__doc__, re.M) == list(defaults(kind))


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_single_effect_shows_the_settings_of_its_table(kind):
    table = {name: setting.default for name, setting in kind.table[kind.effect].settings.items()}
    assert list(defaults(kind).items())[2 : 2 + len(table)] == list(table.items())


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_single_effect_is_its_chain_with_the_same_settings(kind):
    given = {name: setting.default[-1] for name, setting in kind.table[kind.effect].settings.items()}
    chain = kind.__base__("image", 1, effects={kind.effect: given})
    single = kind("image", **given)
    assert (single.settings, single.effect_prob) == (chain.settings, chain.effect_prob)


def test_a_config_gives_a_single_effect_its_settings():
    config = {"_target_": "monai_ext.transforms.RandMRIBlurd", "keys": "image", "fwhm_mm": [1, 2]}
    assert ConfigParser({"blur": config}).get_parsed_content("blur").settings == {"blur": {"fwhm_mm": (1, 2)}}


def test_a_subclass_keeps_its_own_constructor():
    class Coarse(T.RandJPEGd):
        def __init__(self, keys):
            super().__init__(keys, quality=5)

    assert Coarse("image").settings["jpeg"]["quality"] == (5, 5)
