"""A trained model as it is stored: one set of weights or an ensemble of several, each with its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from monai_ext.errors import DataError
from monai_ext.models.config import Config
from monai_ext.models.files import has_plan
from monai_ext.models.plan import StoredPlan
from monai_ext.seeding import preserved_globals
from monai_ext.utils.weights import load_weights


def _agreed(plan: StoredPlan) -> dict[str, Any]:
    """What the members of an ensemble must have in common, by name."""
    fields = {name: getattr(plan, name) for name in plan.shared} or {"inputs and outputs": plan.network_io()}
    return fields | {"postprocessing": plan.overlays.get("postprocessing")}


class Model:
    """The weights of a run, an export or a cross-validation, with the plans that lie beside them.

    Args:
        weights: the members' files, as `find_weights` gives them.
        kind: the class of the task's plans.
        config: builds the networks.
        settings: the bundle's, such as `weights_key`.
        plan_dir: has the plan, if that is not beside the weights.

    Attributes:
        folder: that of the first member's plan.
        plans: of each member.
        plan: the first of these. That of an ensemble knows the others, and has learned all their cases.
    """

    def __init__(
        self,
        weights: Sequence[Path],
        kind: type[StoredPlan],
        config: Config,
        settings: Mapping[str, Any],
        plan_dir: Path | None = None,
    ) -> None:
        self.weights = list(weights)
        self.config = config
        self.key = settings.get("weights_key")
        self.folder = plan_dir or self.weights[0].parent
        self.plans: list[Any] = []
        for path in self.weights:
            folder = plan_dir or path.parent
            if has_plan(folder):
                plan = kind.load(folder).under(settings)
            else:
                plan = kind.of_weights(path, settings, config.gives_network)
            plan.is_network_given = config.gives_network
            self.plans.append(plan)
        self.plan = self.plans[0]
        if self.is_ensemble:
            self._check_agreement()
            self.plan.join(self.plans[1:])

    @property
    def is_ensemble(self) -> bool:
        return len(self.plans) > 1

    @property
    def files(self) -> list[Path]:
        """The weights that are read. A network that needs none, such as bicubic enlargement, has none."""
        return [path for path in self.weights if path.is_file()]

    def _check_agreement(self) -> None:
        first = _agreed(self.plan)
        for path, plan in zip(self.weights, self.plans, strict=True):
            if differing := [name for name, value in _agreed(plan).items() if value != first[name]]:
                raise DataError(
                    f"{path.parent} differs from {self.folder} in its {' and '.join(differing)}. Leave one of them out."
                )

    def load_into(self, network: nn.Module, member: int = 0) -> nn.Module:
        """Give a network the weights of a member, all of which must fit."""
        if getattr(network, "needs_no_weights", False):
            return network
        return load_weights(network, self.weights[member], key=self.key, adapt=self.plans[member].translate)

    def config_of(self, member: int) -> Config:
        """A copy of the config whose parts follow from the plan of a member."""
        return self.config.with_values(plan=self.plans[member])

    def new_network(self, member: int = 0) -> nn.Module:
        """A member's network with its weights, on the CPU, ready to predict."""
        with preserved_globals():  # it draws its first weights
            return self.load_into(self.config_of(member).value("network_def"), member).eval()
