"""What has no `state_dict`, and must all the same be as it was when a run resumes."""

import os

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import MeanSquaredError, ValidationHandler, from_engine
from monai.losses import DiceCELoss
from monai.transforms import RandGaussianNoised

from monai_ext.data import KeyedLoader
from monai_ext.engines import SupervisedEvaluatorMGPU
from monai_ext.transforms import RandPixelNoised
from tests.support import toy
from tests.support.processes import launch


def crash():
    raise InterruptedError


def results(make, folder):
    """Of an undisturbed run, and of one that is stopped in its third epoch."""
    found = []
    for name, stops in (("whole", [None]), ("broken", [8, None])):
        for stop in stops:
            trainer, scores = make(max_epochs=4, checkpoint_dir=folder / name, checkpoint_interval=1)
            if stop:
                trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), crash)
                with pytest.raises(InterruptedError):
                    trainer.run()
            else:
                trainer.run()
        found.append((toy.weights(trainer.module).tolist(), dict(scores)))
    return found


@pytest.mark.parametrize("changed", ["loss", "layer", "transform"])
def test_a_number_that_a_handler_set_once_is_kept(tmp_path, changed):
    def make(**options):
        trainer = toy.trainer(
            net=toy.network(dropout=0.5), loss_function=DiceCELoss(sigmoid=True, lambda_ce=1), **options
        )
        owner, name = {
            "loss": (trainer.loss_function, "lambda_ce"),
            "layer": (trainer.module[2], "p"),
            "transform": (trainer.data_loader.dataset.transform.transforms[1], "prob"),
        }[changed]
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: setattr(owner, name, 0))
        return trainer, {}

    whole, resumed = results(make, tmp_path)
    assert whole == resumed


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_see_a_changed_transform_after_a_resume_only_if_they_did_before(tmp_path, persistent):
    def make(**options):
        loader = KeyedLoader(toy.augmented(), 4, num_workers=1, persistent_workers=persistent)
        trainer = toy.trainer(loader, **options)
        noise = loader.dataset.transform.transforms[1]
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: setattr(noise, "prob", 0))
        return trainer, {}

    whole, resumed = results(make, tmp_path)
    assert whole == resumed


def train_by_rank(folder, epochs):
    """With a class weight and a noise of this rank's own. Returns its last noise."""
    rank = int(os.environ.get("RANK", 0))
    noise = RandGaussianNoised("image", 1.0).set_random_state(rank)
    options = {"max_epochs": epochs, "checkpoint_dir": folder}
    options["prepare_batch"] = lambda batch, *_, **__: (noise(batch)["image"], batch["label"])
    toy.trainer(loss_function=torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.0 + rank)), **options).run()
    return noise.rand_gaussian_noise.noise.flatten()[0]


def test_ranks_keep_their_own_draws_and_weights_when_there_are_more_of_them(tmp_path):
    launch(1, train_by_rank, tmp_path, 1).ok()
    first, second = launch(2, train_by_rank, tmp_path, 2).ok().results
    assert first != second


def test_a_number_that_no_handler_changed_follows_the_script(tmp_path):
    toy.trainer(net=toy.network(dropout=0.5), max_epochs=1, checkpoint_dir=tmp_path).run()
    longer = toy.trainer(net=toy.network(dropout=0.1), checkpoint_dir=tmp_path)
    longer.run()
    assert longer.module[2].p == 0.1


@pytest.mark.parametrize("kind", [SupervisedEvaluator, SupervisedEvaluatorMGPU])
def test_a_random_validation_goes_on_with_its_draws(tmp_path, kind):
    def make(**options):
        net = toy.network()
        torch.manual_seed(0)
        loader = DataLoader(Dataset(toy.items(2), RandGaussianNoised("image", 1.0)))
        metric = {"error": MeanSquaredError(output_transform=from_engine(["pred", "label"]))}
        evaluator = kind("cpu", loader, net, key_val_metric=metric)
        trainer = toy.trainer(net=net, train_handlers=[ValidationHandler(1, evaluator)], **options)
        scores = {}
        evaluator.add_event_handler(Events.COMPLETED, lambda engine: scores.update(engine.state.metrics))
        return trainer, scores

    whole, resumed = results(make, tmp_path)
    assert whole == resumed and whole[1]["error"] > 0


@pytest.mark.parametrize("kind", ["function", "seeded", "unseeded"])
def test_a_random_prepare_batch_goes_on_with_its_draws(tmp_path, kind):
    def make(**options):
        noise = RandGaussianNoised("image", 1.0).set_random_state(1)
        prepare = {
            "function": lambda batch, *_, **__: (noise(batch)["image"], batch["label"]),
            "seeded": RandPixelNoised("image", value_range=(-5, 5)).set_random_state(3).prepare_batch,
            "unseeded": RandPixelNoised("image", value_range=(-5, 5)).prepare_batch,
        }[kind]
        return toy.trainer(prepare_batch=prepare, **options), {}

    whole, resumed = results(make, tmp_path)
    assert whole == resumed
