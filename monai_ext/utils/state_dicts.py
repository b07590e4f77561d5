"""Finding a network's tensors in what a weights file holds, however that is nested and prefixed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from monai_ext.errors import DataError, abbreviate
from monai_ext.utils.files import PathLike

State = dict[str, Any]

_WRAPPERS = ("module.", "_orig_mod.")
_PREFERRED = ("network", "model", "state_dict", "net", "params_ema", "params", "")  # of entries that fit equally
_MAX_NESTING = 2
_ONE_LAYER = 2  # tensors; so few can match by chance


class Part(NamedTuple):
    """The tensors in a file's `entry`, such as `params_ema`, whose keys start with `prefix`, such as `net_g.`."""

    entry: str
    prefix: str

    @property
    def key(self) -> str:
        """Its name for `weights_key`."""
        return f"{self.entry}.{self.prefix}".strip(".")

    def answers_to(self, key: str | None) -> bool:
        return key is None or str(key).strip(".") in (self.key, self.entry, self.prefix.strip("."))


class Match(NamedTuple):
    """A `part` as the weights of the network, or of its `submodule`.

    `named` keys agree, and `fitting` has those whose shapes agree too, as the network spells them.
    """

    part: Part
    submodule: str
    fitting: State
    named: int


def bare(key: str) -> str:
    """Without what DataParallel, DistributedDataParallel and `torch.compile` add."""
    while key.startswith(_WRAPPERS):
        key = key.split(".", 1)[1]
    return key.replace("_orig_mod.", "")


def entries_of(content: Any, name: str = "", depth: int = _MAX_NESTING) -> dict[str, State]:
    """Each mapping in `content` that holds tensors, by its dotted place; the top level's is ""."""
    if not isinstance(content, Mapping):
        return {}
    state = {bare(key): value for key, value in content.items() if isinstance(key, str)}
    found = {name: state} if any(isinstance(value, torch.Tensor) for value in state.values()) else {}
    for key, value in state.items() if depth else ():
        found |= entries_of(value, f"{name}.{key}".lstrip("."), depth - 1)
    return found


def tensors_of(entries: Mapping[str, State], part: Part) -> dict[str, torch.Tensor]:
    """By their keys without the prefix."""
    items = entries[part.entry].items()
    return {k.removeprefix(part.prefix): v for k, v in items if k.startswith(part.prefix) and torch.is_tensor(v)}


def _splits(key: str) -> Iterator[tuple[str, str]]:
    cuts = [0, *(place + 1 for place, letter in enumerate(key) if letter == ".")]
    return ((key[:cut], key[cut:]) for cut in cuts)


def _fits(saved: Any, wanted: Any) -> bool:
    return getattr(saved, "shape", None) == getattr(wanted, "shape", None)


def _matches(entries: Mapping[str, State], wanted: State, in_submodules: bool) -> list[Match]:
    """Every pair of a prefix in the file and one in the network after which some keys agree."""
    places = defaultdict(list)
    found = defaultdict[tuple[Part, str], State](dict)
    for name in wanted:
        for submodule, rest in _splits(bare(name)):
            if bool(submodule) == in_submodules:
                places[rest].append((submodule, name))
    for entry, state in entries.items():
        for key, value in state.items():
            for prefix, rest in _splits(key):
                for submodule, name in places.get(rest, ()):
                    if not submodule or _fits(value, wanted[name]):
                        found[Part(entry, prefix), submodule][name] = value
    return [
        Match(*place, {name: value for name, value in named.items() if _fits(value, wanted[name])}, len(named))
        for place, named in found.items()
    ]


def _is_chance(match: Match, entries: Mapping[str, State], wanted: State) -> bool:
    """With prefixes cut off, unrelated networks share a few keys. A true match is most of the entry or the network."""
    if not match.submodule and (not match.part.prefix or match.named == len(wanted)):
        return False
    return match.named <= max(_ONE_LAYER, min(len(entries[match.part.entry]), len(wanted)) / 2)


def _is_plain(match: Match) -> bool:
    """It has the network's very keys, in a usual entry."""
    return match.part.entry in _PREFERRED and not match.part.prefix and not match.submodule


def preference(part: Part) -> int:
    """Lower is better."""
    return _PREFERRED.index(part.entry) if part.entry in _PREFERRED else len(_PREFERRED)


def _is_same(first: State, second: State) -> bool:
    pairs = ((value, second[name]) for name, value in first.items() if torch.is_tensor(value))
    return first.keys() == second.keys() and all(a is b or torch.equal(a, b) for a, b in pairs)


def ambiguous(path: PathLike, keys: list[str]) -> DataError:
    """The error for a file in which the parts with these `keys` would each do."""
    return DataError(
        f"{path} holds several sets of weights that would do: {abbreviate(keys)}. Choose one, as with --weights_key "
        f"{keys[-1]}."
    )


def best_matches(
    path: PathLike, entries: Mapping[str, State], wanted: State, key: str | None, in_submodules: bool
) -> list[Match]:
    """The parts that fill most of the `wanted` state and differ from each other, with the one to take first.

    Args:
        path: the file, for messages.
        entries: what it holds.
        wanted: the network's state dict.
        key: the only part to consider, however little of the network it fills.
        in_submodules: a part may be the weights of a submodule, if it is most of its entry or of the network.

    Raises:
        DataError: when nothing has that `key`, or nothing decides between several parts.
    """
    matches = _matches(entries, wanted, False)
    matches = [match for match in matches if match.part.key == key or not _is_chance(match, entries, wanted)]
    if in_submodules and all(2 * len(match.fitting) <= len(wanted) for match in matches):
        matches += [match for match in _matches(entries, wanted, True) if not _is_chance(match, entries, wanted)]
    matches.sort(key=lambda m: (-len(m.fitting), -m.named, len(m.submodule), preference(m.part), len(m.part.prefix)))
    allowed = [match for match in matches if match.part.answers_to(key)]
    if matches and not allowed:
        keys = list(dict.fromkeys(match.part.key for match in matches if match.named == matches[0].named))
        fix = f"Use {' or '.join(keys[:5])}" if all(keys) else "Leave it unset"
        raise DataError(f"weights_key is {key}, under which {path} has no weights for this network. {fix}.")
    best: list[Match] = []
    for match in allowed:
        if len(match.fitting) == len(allowed[0].fitting) and not any(_is_same(match.fitting, m.fitting) for m in best):
            best.append(match)
    rivals = [match for match in best if _standing(match) == _standing(best[0])]
    if len(rivals) > 1 and not _is_plain(rivals[0]):
        if len({match.part for match in rivals}) > 1:
            raise ambiguous(path, list(dict.fromkeys(match.part.key for match in rivals)))
        raise DataError(
            f"{path} fits several parts of this network: {abbreviate([m.submodule.rstrip('.') for m in rivals])}. "
            "Load it into the one that is meant, with monai_ext.engines.load_weights."
        )
    return best


def _standing(match: Match) -> tuple[int, int]:
    return preference(match.part), match.named
