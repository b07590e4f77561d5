"""The segmentation plan."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from monai_ext.cases.names import words
from monai_ext.errors import SettingError
from monai_ext.io.volumes import Volume
from monai_ext.labels import LabelTable
from monai_ext.losses import PartialDiceCELoss, PooledDiceCELoss
from monai_ext.models.files import bundle_config_file
from monai_ext.models.nnunet_files import is_nnunet
from monai_ext.models.plan import StoredPlan
from monai_ext.networks import NnUNet, ResidualUNet
from monai_ext.optimizers import ConvMuon
from monai_ext.regions import Regions
from monai_ext.tasks.segmentation.axis_order import FILE, ORDERS, UNKNOWN, in_usual_sequence, shared_order, stated_order
from monai_ext.tasks.segmentation.importing.bundle import read_bundle
from monai_ext.tasks.segmentation.importing.nnunet import read_nnunet
from monai_ext.tasks.segmentation.plan_wording import SHORT_NAMES, plan_facts
from monai_ext.tasks.segmentation.prediction.decoding import BitDecoder, Decoder, PaintingDecoder
from monai_ext.tasks.segmentation.preprocessing import ARITHMETICS, Preprocessing
from monai_ext.utils import settings
from monai_ext.utils.arguments import check_arguments
from monai_ext.volumes.preprocessing import NORMALIZATIONS
from monai_ext.volumes.stock_steps import around_resampling, built
from monai_ext.workflow.networks import build_network

RECIPES = ("short", "full")
_LOSSES = {"pooled": PooledDiceCELoss, "partial": PartialDiceCELoss}
OPTIMIZERS: dict[str, tuple[type[torch.optim.Optimizer], dict[str, Any]]] = {
    "muon": (ConvMuon, {}),
    "sgd": (torch.optim.SGD, {"momentum": 0.99, "nesterov": True, "weight_decay": 3e-5}),
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.05, "fused": True}),
}
_SIZE_ARGUMENTS = ("img_size", "input_image_size")


@dataclass
class Plan(StoredPlan):
    """How scans are prepared and which network reads them. Lengths and sides are in the `axis_order`.

    Attributes:
        labels: name -> value; the network has one output channel per label, by rising value.
        channels: the names of the input channels.
        spacing: in mm; every scan is resampled to it.
        normalization: per channel, a `kind`. "ct" clips to `low` and `high` and then uses a fixed `mean` and `std`,
            after moving any `levels` three quarters of the way to even spacing;
            "volume" uses each volume's own mean and deviation, and "rescale_to_0_1" its own ends; "rgb_to_0_1"
            divides by 255; "color" is "volume" over all channels together. A rule with `steps` runs those transforms
            of MONAI's instead, as a bundle did.
        patch_size: in voxels at `spacing`.
        network_name: `ResidualUNet` or a class in `monai.networks.nets`, built with `network_args`.
        ignore_label: the value of unannotated voxels.
        spellings: name -> value, for the labels' further names.
        partly_drawn: the labels or regions that are unknown in some training case.
        train_cases: the names of the cases that were trained on; `validation_cases` likewise.
        mirror_axes: training flips patches along these, and inference averages over the flips.
        training_ranges: of the training cases' sizes and intensities, for warnings at inference.
        recipe: "short" or "full", which has chosen the sizes and the next three.
        loss_kind: "pooled" for `PooledDiceCELoss`, or "partial" for `PartialDiceCELoss`.
        optimizer_kind: "muon", "sgd" or "adamw".
        peak_rate: the `learning_rate`, unless that is set.
        bfloat16: a `ResidualUNet` trains in it, on a CPU that has it.
        foreground_prob: the share of the patches that are placed on a label.
        augmentation: "device" for `RandAugmentd`; or "loader", where patches are warped and mirrored as they are cut.
        margin: patches are cut larger by this share of their size on each side, and warped on the device. With none,
            they are warped as they are cut.
        keeps_thick_slices: those of a scan are not interpolated.
        interpolates_labels: training resamples each label's mask linearly, and not by its nearest neighbor.
        chooses_components: validation fills in `largest_component`.
        flat_axis: the network is 2D, and takes the slices across this axis one by one.
        crop: scans are cut to the box around what is not padding.
        swapped_labels: pairs of names. If there are any, the first axis is mirrored too, and they change places.
        regions: name -> values; the network then has one sigmoid output for each. See `Regions` for `painted`.
        batch_share: the patches in one device's batch.
        steps: of the whole run, over `max_epochs`.
        memory_gb: what a training step is expected to take on one device.
        reasons: for each choice, by the name of its line in `describe`.
        largest_component: the labels of which only the largest connected part is kept.
        takes_pictures: each case is one 2D image, so numbered files are cases and not channels.
        axis_order: where the network's axes run to: "RAS", or that with other directions, as in "LPS". With "file" or
            "unknown" it takes each scan as it is stored.
        arithmetic: "own", or "nnunet" for nnU-Net's crop to what is not 0, its splines, and its windows.
        largest_unions: steps of a postprocessing, each of which keeps the largest part of some values together.
        colors: if the masks were in color, the label that each color stood for.
        has_orientation: false if the training scans were all NIfTI files with neither qform nor sform.
    """

    task = "segmentation"
    shared = ("labels", "channels", "regions", "axis_order", "largest_unions")
    records = (
        *("recipe", "steps", "max_epochs", "memory_gb", "reasons", "largest_component", "batch_share", "_ranges"),
        *("spellings", "colors", "has_orientation", "peak_rate", "bfloat16"),
    )
    origin = None  # type: Any  # of an nnU-Net model in use: its data set's name, and the content of its dataset.json
    step_seconds = 0.0  # in a trial on a GPU. It varies between runs, and so is not stored
    expected_seconds = 0.0  # of all steps, by that trial
    network_advice = "Make each side of patch_size a multiple of its total stride, and check its channels."

    labels: dict[str, int]
    channels: list[str]
    spacing: list[float]
    normalization: list[dict[str, Any]]
    patch_size: list[int]
    network_name: str
    network_args: dict[str, Any]
    ignore_label: int | None = None
    train_cases: list[str] = field(default_factory=list)
    validation_cases: list[str] = field(default_factory=list)
    mirror_axes: list[int] = field(default_factory=list)
    training_ranges: dict[str, Any] = field(default_factory=dict)
    recipe: str = "short"
    flat_axis: int | None = None
    crop: bool = False
    swapped_labels: list[list[str]] = field(default_factory=list)
    regions: dict[str, list[int]] = field(default_factory=dict)
    painted: list[int] | None = None
    batch_share: int = 4
    steps: int = 0
    max_epochs: int = 20
    memory_gb: float = 0.0
    reasons: dict[str, str] = field(default_factory=dict)
    largest_component: list[str] = field(default_factory=list)
    takes_pictures: bool = False
    loss_kind: str = "pooled"
    optimizer_kind: str = "muon"
    peak_rate: float = 0.01
    bfloat16: bool = False
    foreground_prob: float = 0.66
    augmentation: str = "device"
    margin: float = 0.0
    keeps_thick_slices: bool = True
    interpolates_labels: bool = True
    chooses_components: bool = True
    spellings: dict[str, int] = field(default_factory=dict)
    partly_drawn: list[str] = field(default_factory=list)
    colors: dict[str, str] = field(default_factory=dict)
    has_orientation: bool = True
    axis_order: str = "RAS"
    arithmetic: str = "own"
    largest_unions: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.table = LabelTable(self.labels | self.spellings)
        self.is_choosing_components = False
        self.labels = self.table.as_dict()
        self.region_table = Regions(self.regions, self.painted) if self.regions else None
        self.recipe = settings.choice("recipe", self.recipe, RECIPES)
        self.loss_kind = settings.choice("loss_kind", self.loss_kind, _LOSSES)
        self.optimizer_kind = settings.choice("optimizer_kind", self.optimizer_kind, OPTIMIZERS)
        self.augmentation = settings.choice("augmentation", self.augmentation, ("device", "loader"))
        self.axis_order = settings.choice("axis_order", self.axis_order, ORDERS)
        self.arithmetic = settings.choice("arithmetic", self.arithmetic, ARITHMETICS)
        self.largest_unions = [[settings.integer("largest_unions", v) for v in own] for own in self.largest_unions]
        self.flat_axis = settings.choice("flat_axis", self.flat_axis, (None, 0, 1, 2))
        self.spacing = settings.each_axis(settings.positive, "spacing", self.spacing, 3)
        self.patch_size = settings.each_axis(settings.integer, "patch_size", self.patch_size, 3)
        self.mirror_axes = sorted({settings.choice("mirror_axes", axis, range(3)) for axis in self.mirror_axes})
        for rule in settings.per_axis("normalization", self.normalization, len(self.channels)):
            for step in itertools.chain(*around_resampling([rule])):
                built(step)
            if settings.choice("normalization", rule["kind"], NORMALIZATIONS) == "ct":
                for key in ("low", "high", "mean", "std"):
                    settings.number(f"The normalization's {key}", rule[key])
                levels = [settings.number("The normalization's levels", v) for v in rule.get("levels", (0, 1))]
                if len(levels) < 2 or levels != sorted(set(levels)):
                    raise SettingError(f"The normalization's levels must be two or more rising values, got {levels}.")

    @classmethod
    def example(cls) -> Plan:
        arguments = {"features": [8, 16, 32], "strides": [2, 2]}
        labels = {"background": 0, "label_1": 1, "label_2": 2}
        return cls(labels, ["image"], [1.0] * 3, [{"kind": "volume"}], [32] * 3, "ResidualUNet", arguments)

    @classmethod
    def of_weights(cls, weights: Path, settings: Mapping[str, Any], gives_network: bool) -> Plan:
        if is_nnunet(weights):
            return read_nnunet(cls, weights, settings.get("axis_order"))
        if bundle_config_file(weights.parent):
            return read_bundle(cls, weights, settings)
        return super().of_weights(weights, settings, gives_network)

    def under(self, settings: Mapping[str, Any]) -> Plan:
        given = in_usual_sequence(stated_order(settings.get("axis_order")))[0]
        if (given, self.axis_order) == (FILE, UNKNOWN):
            self.axis_order = FILE
        elif given not in (UNKNOWN, self.axis_order):
            raise SettingError(
                f"This model's plan has the axis_order {self.axis_order}, and a setting cannot change that. Leave it "
                "out, or give the other tool's own folder."
            )
        return self

    @property
    def conventions(self) -> list[str]:
        """The `axis_order` and the `arithmetic`, where they are not ours."""
        return [value for value in (self.axis_order, self.arithmetic) if value not in ("RAS", "own")]

    @property
    def averages_logits(self) -> bool:
        """Whether a prediction comes from logits: those of one model, or the mean over nnU-Net's folds of one plan."""
        names = ("arithmetic", "spacing", "patch_size", "network_args")
        are_alike = all(getattr(other, name) == getattr(self, name) for other in self.other_plans for name in names)
        return not self.other_plans or (self.arithmetic == "nnunet" and are_alike)

    @property
    def outputs(self) -> list[str]:
        """The names of the network's output channels."""
        return list(self.regions or self.labels)

    @property
    def keeps_overlaps(self) -> bool:
        """Whether each label is a region, so that a prediction holds a bit for each."""
        return bool(self.regions) and self.painted is None

    @property
    def axes(self) -> list[int]:
        """The axes that the network sees."""
        return [axis for axis in range(3) if axis != self.flat_axis]

    @property
    def network_patch(self) -> list[int]:
        return [self.patch_size[axis] for axis in self.axes]

    @property
    def network_spacing(self) -> list[float]:
        return [self.spacing[axis] for axis in self.axes]

    @property
    def channels_last(self) -> bool:
        """Whether that memory layout pays. Instance normalization copies its input out of it."""
        return self.network_args.get("norm") != "instance"

    @property
    def flip_axes(self) -> list[int]:
        """The axes that are mirrored, with or without an exchange of labels."""
        return sorted({*self.mirror_axes, 0}) if self.swapped_labels else self.mirror_axes

    @property
    def swapped_ranks(self) -> list[list[int]]:
        """The `swapped_labels` as channels."""
        return [[self.table.values.index(self.labels[name]) for name in pair] for pair in self.swapped_labels]

    @property
    def mirrored_outputs(self) -> list[int]:
        """For each output channel, the one that takes its place when the first axis is flipped."""
        order = list(range(len(self.outputs)))
        for one, other in self.swapped_ranks:
            order[one] = other
            order[other] = one
        return order

    def decoder(self, threshold: float = 0) -> Decoder:
        """From the network's outputs to label values. The `threshold` is for regions."""
        if self.keeps_overlaps:
            return BitDecoder(len(self.regions), threshold)
        if self.regions:
            return PaintingDecoder(self.painted or [], threshold)
        return Decoder(self.table.values)

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        return {"inputs": (self.channels, self.network_patch), "outputs": (self.outputs, self.network_patch)}

    def planned_network(self) -> nn.Module:
        derived: dict[str, Any] = {"spatial_dims": len(self.axes), "in_channels": len(self.channels)}
        derived |= {"out_channels": len(self.outputs), **dict.fromkeys(_SIZE_ARGUMENTS, self.network_patch)}
        network = build_network(self.network_name, self.network_args, derived, [ResidualUNet, NnUNet])
        if isinstance(network, ResidualUNet):
            network.trains_in_bfloat16 = self.bfloat16
        return network

    def make_loss(self, **options: Any) -> nn.Module:
        """The planned loss, with these further arguments."""
        kind = _LOSSES[self.loss_kind]
        check_arguments("loss", kind, options, "For another class, name it in loss#_target_.")
        return kind(**{"sigmoid": True, **options}) if self.regions else kind(**options)

    def make_optimizer(self, params: Iterable[torch.Tensor], lr: float, **options: Any) -> torch.optim.Optimizer:
        """The planned optimizer of `params`, with the learning rate `lr` and these further arguments."""
        kind, usual = OPTIMIZERS[self.optimizer_kind]
        if kind is ConvMuon:  # these two only choose among torch's kernels, and a resume may change them
            options = {name: value for name, value in options.items() if name not in ("fused", "foreach")}
        check_arguments("optimizer", kind, options, "For another class, name it in optimizer#_target_.")
        return kind(params, **{"lr": lr, **usual, **options})

    def training_amp(self, amp: Any, device: torch.device) -> Any:
        """`ConvMuon` lets weights grow until a step overflows fp16, so a GPU takes bf16, or else float32."""
        if settings.literal(amp) in ("auto", True) and device.type == "cuda" and self.optimizer_kind == "muon":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else False
        return amp

    def rows_in(self, source: Plan) -> list[int | None]:
        """Any spellings match, whatever their case and separators. A label without a name goes by its value."""
        by_name = {words(name): row for row, name in enumerate(source.outputs)}
        by_value = {source.labels.get(name): row for row, name in enumerate(source.outputs)}
        for name, value in source.spellings.items():
            if value in by_value:
                by_name.setdefault(words(name), by_value[value])
        rows = []
        for name in self.outputs:
            value = self.labels.get(name, -1)
            spellings = [name, *(other for other, own in self.spellings.items() if own == value)]
            row = next((by_name[words(own)] for own in spellings if words(own) in by_name), None)
            if row is None and value in by_value and not (self.regions or source.regions):
                is_unnamed = value == 0 or f"label_{value}" in (name, source.outputs[by_value[value]])
                row = by_value[value] if is_unnamed else None
            rows.append(row)
        return rows

    def with_another_class(self) -> Plan:
        labels = {f"label_{value}": value for value in range(len(self.outputs) + 1)}
        return replace(self, labels=labels, spellings={}, regions={}, painted=None, swapped_labels=[], overlays={})

    def activation(self) -> str:
        return "sigmoid" if self.regions else "softmax"

    def join(self, others: Sequence[Plan]) -> None:
        """An ensemble keeps the largest part only of those labels for which all its members do."""
        super().join(others)
        for other in others:
            self.largest_component = [name for name in self.largest_component if name in other.largest_component]

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        raise SettingError("An ensemble needs the bundle's own inferer. Change its windows instead.")

    def describe(self) -> str:
        lines = ["Plan:"]
        for name, fact in plan_facts(self).items():
            if fact.value is not None:
                label = f"  {SHORT_NAMES.get(name, name)}: "
                lines.append(label + fact.value.replace("\n", "\n" + " " * len(label)))
            if fact.note:
                lines.append(f"      {fact.note}")
        if self.expected_seconds:
            duration = tqdm.format_interval(self.expected_seconds)
            lines.append(f"  duration: about {duration}, and the validations")
            lines.append(f"      a trial step took {self.step_seconds:.3g} s; train_time plans for another time")
        return "\n".join(lines)

    def check_axis_order(self, paths: Sequence[Path]) -> None:
        """Refuse scans that leave a doubt about the order in which the model should see them."""
        if self.axis_order == UNKNOWN:
            shared_order(paths)

    @property
    def preprocessing(self) -> Preprocessing:
        """The steps from a scan's files to the network's input."""
        return ARITHMETICS[self.arithmetic](self)

    def prepare(self, volumes: Sequence[Volume], name: object) -> dict[str, Any]:
        """The item for the files of one scan, which messages call by `name`."""
        box = self.preprocessing.box_of(volumes)
        image = self.preprocessing.image(volumes, name, box)
        item = self.preprocessing.as_item(image, volumes[0].grid, box)
        return item | self.other_images(lambda plan: plan.preprocessing.image(volumes, name, box))
