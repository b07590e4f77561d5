"""A whole task in one file: naming the class of an image, from `DATA/<class>/<image>`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from monai_ext.handlers import ExampleSaver
from monai_ext.io.pixels import resized, to_unit
from monai_ext.io.raster import read_raster
from monai_ext.metrics import CaseMetric
from monai_ext.reports.figures import render
from monai_ext.utils.files import write_csv
from monai_ext.utils.paths import existing_path
from monai_ext.utils.settings import integer
from monai_ext.workflow import ImageInputs, PredictionSaver, Setting, StoredPlan, Task, schema
from monai_ext.workflow.inputs import image_files
from monai_ext.workflow.networks import build_network
from monai_ext.workflow.run import from_settings
from monai_ext.workflow.selection import announce_split, namesakes, pixel_digest, split_for


@dataclass
class Plan(StoredPlan):
    """What inference needs beside the weights."""

    task = "classification"
    inherited = ("image_size",)

    classes: list
    image_size: int
    train_cases: list = field(default_factory=list)
    validation_cases: list = field(default_factory=list)

    @classmethod
    def example(cls):
        return cls(["a", "b"], 32)

    def network_io(self):
        return {"inputs": (["red", "green", "blue"], [self.image_size] * 2), "outputs": (self.classes, [])}

    def planned_network(self):
        shapes = {"in_shape": [3, self.image_size, self.image_size], "classes": len(self.classes)}
        return build_network("Classifier", {"channels": [8, 16], "strides": [2, 2]}, shapes)

    def with_another_class(self):
        return Plan([*self.classes, ""], self.image_size)

    def prepare(self, source):
        return to_unit(resized(read_raster(source), [self.image_size] * 2).expand(3, -1, -1))


class Cases:
    """Finds the images, splits them, and makes the plan."""

    @from_settings
    def __init__(self, run, dataset_dir, split_file, fold):
        root, self.plan = existing_path("dataset_dir", dataset_dir), run.saved_plan(Plan)
        names, source = image_files(run, root)
        self.files = {name: source(number) for number, name in enumerate(names)}
        new = namesakes(run, self.plan, names, lambda name: pixel_digest(read_raster(self.files[name])))
        self.split = split_for(run, root, names, split_file, fold, self.plan, new=new)
        announce_split(run, root, len(self.split.train), len(self.split.validation), self.split.source)
        if run.mode == "train":
            classes = sorted({path.parent.name for path in self.files.values()})
            image_size = Plan.chosen_fields(run.settings, self.plan, run.source_plan)["image_size"] or 32
            self.plan = Plan(classes, image_size, self.split.train, self.split.validation)


class LabeledImages(Sequence):
    """The items of one side of the split."""

    def __init__(self, cases, names):
        self.plan, self.files, self.names = cases.plan, cases.files, names

    def __len__(self):
        return len(self.names)

    def fingerprint(self):
        return " ".join(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        label = self.plan.classes.index(self.files[name].parent.name)
        return {"image": self.plan.prepare(self.files[name]), "label": torch.tensor(label), "name": name}


class UnlabeledImages(ImageInputs):
    """The items of inference."""

    @from_settings
    def __init__(self, run, plan, dataset_dir):
        self.plan = plan
        super().__init__(run, *image_files(run, existing_path("dataset_dir", dataset_dir)))

    def __getitem__(self, index):
        source, names = self.named(index)
        return {"image": self.plan.prepare(source), **names}


class Accuracy(CaseMetric):
    headline = "accuracy"

    def measure(self, pred, label, batch):
        return torch.tensor([[float(logits.argmax() == truth)] for logits, truth in zip(pred, label, strict=True)])

    def case_scores(self, records):
        return {"accuracy": records[:, 0]}


class Examples(ExampleSaver):
    def draw(self, item):
        return {"images": {item["name"]: render(item["image"].cpu().numpy())}}


class ClassSaver(PredictionSaver):
    def __init__(self, run, folder):
        super().__init__(folder)
        self.classes = run.saved_plan(Plan).classes

    def save(self, sample):
        return {"name": sample["name"], "class": self.classes[int(sample["pred"].argmax())]}

    def write_tables(self, rows):
        write_csv(self.folder / "classes.csv", rows)


SETTINGS = (
    Setting("image_size", integer, None, "Every image is resized to this side; by default 32"),
    schema.learning_rate(0.003),
    schema.skip_bad_cases(schema.INFERENCE),
)
TASK = Task(SETTINGS, batch_share=8, saver=ClassSaver, tables=["classes.csv"], examples=Examples, plan=Plan)
