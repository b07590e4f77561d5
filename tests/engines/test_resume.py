"""Resume in scripts that use the trainer with stock parts. Kills and signals are in tests/bundles."""

import contextlib
import json
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.data import ArrayDataset, DataLoader, DistributedSampler
from monai.handlers import (
    CheckpointLoader,
    CheckpointSaver,
    EarlyStopHandler,
    LrScheduleHandler,
    MeanSquaredError,
    MetricLogger,
    ValidationHandler,
    from_engine,
)
from monai.losses import DiceCELoss, DiceLoss
from torch.nn import BCEWithLogitsLoss
from torch.optim import lr_scheduler

from monai_ext.data import KeyedLoader
from monai_ext.engines import Preempted, SupervisedEvaluatorMGPU
from monai_ext.engines.parts import find_parts
from monai_ext.errors import ResumeError
from monai_ext.losses import CharbonnierLoss, PSNRLoss
from tests.support import faults, toy
from tests.support.formats import FIXTURES
from tests.support.processes import launch


class Crash(Exception):
    pass


class Drift:
    """A batch transform with state."""

    def __init__(self):
        self.offset = np.zeros(1, np.float32)

    def __call__(self, batch):
        self.offset += 0.01
        return {**batch, "image": batch["image"] + float(self.offset[0])}

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def crash_at(engine, step):
    def crash():
        raise Crash

    if step:
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=step), crash)


def script(folder, crash=None, plain=False, amp=False):
    """Every kind of state at once; the scores get worse, so that a forgotten best score would show."""
    net, pair = toy.network(norm=True, dropout=0.2), from_engine(["pred", "label"])
    optimizer = torch.optim.AdamW(net.parameters(), 0.02)
    stopper = EarlyStopHandler(4, lambda engine: engine.state.metrics["error"])
    saver = CheckpointSaver(folder, {"model": net}, save_key_metric=True, key_metric_filename="model.pt")
    evaluator = SupervisedEvaluatorMGPU(
        "cpu",
        KeyedLoader(toy.items(4)),
        net,
        key_val_metric={"error": MeanSquaredError(output_transform=pair)},
        val_handlers=[saver, stopper],
    )
    handlers = [
        CheckpointLoader(str(folder.parent / "start.pt"), {"model": net}),
        LrScheduleHandler(torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3], 0.7)),
        ValidationHandler(1, evaluator, exec_at_start=True),
    ]
    loader = DataLoader(toy.augmented(15), batch_size=2, shuffle=True) if plain else KeyedLoader(toy.augmented(15), 3)
    engine = toy.trainer(
        loader,
        net,
        9,
        optimizer,
        epoch_length=5,
        train_handlers=handlers,
        key_train_metric={"train_error": MeanSquaredError(output_transform=pair)},
        decollate=True,
        accumulation_steps=2,
        amp=amp,
        ema=0.9,
        batch_transform=Drift(),
        checkpoint_dir=folder,
        checkpoint_interval=1,
    )
    stopper.set_trainer(engine)
    warm = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: warm.step())
    crash_at(engine, crash)
    engine.run()
    best = torch.load(folder / "model.pt", weights_only=True) if engine.world.rank == 0 else {}
    state = engine.state
    return (
        *(toy.weights(n).tolist() for n in (net, engine.ema.network)),
        [value.tolist() for value in best.values()],
        (state.iteration, state.metrics, state.best_metric, evaluator.state.best_metric_epoch),
        engine.scaler and engine.scaler.state_dict(),
    )


@pytest.fixture
def start(tmp_path):
    net = toy.network(norm=True)
    net[-1].bias.data += 0.5
    torch.save(net.state_dict(), tmp_path / "start.pt")


@pytest.mark.parametrize("options", [{}, {"plain": True}, {"amp": "fp16"}])
def test_a_crash_at_every_step_changes_nothing(tmp_path, start, options):
    expected = script(tmp_path / "whole", **options)
    steps = expected[3][0]
    assert 15 <= steps < 45, "early stopping should end the run"
    for step in range(1, steps + 1):
        with pytest.raises(Crash):
            script(tmp_path / "broken", step, **options)
    assert script(tmp_path / "broken", **options) == expected
    assert script(tmp_path / "broken", **options) == expected  # finished early, and stays so


def test_a_plain_loader_resumes_exactly_on_three_ranks(tmp_path, start):
    expected = launch(3, script, tmp_path / "whole", plain=True).ok().results
    for step in (4, 13):
        assert launch(3, script, tmp_path / "broken", step, plain=True).codes == [1] * 3
    assert launch(3, script, tmp_path / "broken", plain=True).ok().results[0] == expected[0]


def train(folder, crash=None, **options):
    engine = toy.trainer(**{"checkpoint_dir": folder, "checkpoint_interval": 1, **options})
    crash_at(engine, crash)
    engine.run()
    return toy.weights(engine.module)


def test_another_number_of_processes_continues_with_the_same_samples(tmp_path):
    assert launch(3, train, tmp_path, 3).codes == [1] * 3
    assert launch(2, train, tmp_path, 5).codes == [1] * 2
    torch.testing.assert_close(train(tmp_path), toy.train())


def test_a_finished_run_rests_until_it_is_given_more_epochs(tmp_path, caplog):
    first, saved = train(tmp_path), (tmp_path / "checkpoint.pt").read_bytes()
    assert torch.equal(train(tmp_path, crash=1), first) and "already finished" in caplog.text
    assert (tmp_path / "checkpoint.pt").read_bytes() == saved
    assert torch.equal(train(tmp_path, max_epochs=4, crash=6), toy.train(max_epochs=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": KeyedLoader(toy.augmented(), 4, seed=2)}, "seed: was 1, now 2"),
        ({"loader": KeyedLoader(toy.augmented(), 5)}, "batch_size: was 4, now 5"),
        ({"loader": KeyedLoader(toy.augmented(11), 4)}, "data set: was 10 items"),
        ({"identity": {"labels": {"a": 2}}}, "labels: was {'a': 1}, now {'a': 2}"),
        ({"optimizer": torch.optim.SGD(toy.network().parameters(), 0.5)}, "learning_rate: was 0.1, now 0.5"),
        ({"net": toy.network(norm=True)}, "network .* does not fit"),
    ],
)
def test_another_run_is_refused(tmp_path, options, message):
    train(tmp_path, identity={"labels": {"a": 1}})
    saved = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(ResumeError, match=f"(?s){message}.*another output_dir"):
        train(tmp_path, max_epochs=3, **options)
    assert (tmp_path / "checkpoint.pt").read_bytes() == saved


def test_a_run_that_never_made_a_step_binds_nothing(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, crash=1, loader=KeyedLoader(toy.augmented(), 9))
    assert torch.equal(train(tmp_path), toy.train())


def flip_a_weight(raw):
    place = raw.index(b"data/0") + 200
    return raw[:place] + bytes([raw[place] ^ 1]) + raw[place + 1 :]


@pytest.mark.parametrize("damage", [lambda raw: b"", lambda raw: raw[: len(raw) // 2], flip_a_weight])
def test_a_damaged_checkpoint_gives_way_to_the_previous(tmp_path, caplog, damage):
    with pytest.raises(Crash):
        train(tmp_path, crash=5)
    newest = tmp_path / "checkpoint.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.raises(Crash):
        train(tmp_path, crash=5)
    assert "checkpoint.pt is damaged" in caplog.text and "previous checkpoint, from step 3" in caplog.text
    assert torch.load(tmp_path / "checkpoint_previous.pt", weights_only=True)["iteration"] == 3
    assert torch.equal(train(tmp_path), toy.train())


def test_no_whole_checkpoint_or_a_later_format_is_an_error(tmp_path):
    (tmp_path / "checkpoint.pt").write_bytes(b"")
    with pytest.raises(ResumeError, match="Restore a copy"):
        train(tmp_path)
    torch.save({"format_version": 99, "written_by": "7.0"}, tmp_path / "checkpoint.pt")
    with pytest.raises(ResumeError, match=r"Install monai_ext 7\.0"):
        train(tmp_path)


def test_state_that_cannot_be_saved_fails_before_the_first_step(tmp_path):
    drift = Drift()
    drift.offset = object()
    with pytest.raises(ResumeError, match=r"object\.mine\.offset is a object"):
        train(tmp_path, crash=1, checkpoint_objects={"mine": drift})


def test_each_time_limit_makes_progress(tmp_path):
    for _ in range(5):
        with pytest.raises(Preempted) as caught:
            train(tmp_path, time_limit=1e-9)
        assert caught.value.code == 75
    assert torch.equal(train(tmp_path, time_limit=1e-9), toy.train())


def test_interrupt_and_terminate_epoch_still_work(tmp_path):
    def run(folder, pause):
        engine = toy.trainer(max_epochs=3, checkpoint_dir=folder, checkpoint_interval=1)
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda e: e.terminate_epoch())
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), pause)
        engine.run()
        return engine

    expected = run(tmp_path / "a", lambda e: None)
    paused = run(tmp_path / "b", lambda e: e.interrupt())
    paused.run()
    run(tmp_path / "c", lambda e: e.interrupt())
    for engine in (paused, run(tmp_path / "c", lambda e: None)):
        assert engine.state.iteration == 8 and torch.equal(toy.weights(engine.module), toy.weights(expected.module))


SCHEDULES = {
    "polynomial": lr_scheduler.PolynomialLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "restarts": lr_scheduler.CosineAnnealingWarmRestarts,
    "steps": lambda optimizer, epochs: lr_scheduler.StepLR(optimizer, epochs // 2),
    "milestones": lambda optimizer, epochs: lr_scheduler.MultiStepLR(optimizer, [epochs - 1]),
    "exponential": lambda optimizer, epochs: lr_scheduler.ExponentialLR(optimizer, 0.01 ** (1 / epochs)),
    "chained": lambda optimizer, epochs: lr_scheduler.ChainedScheduler([lr_scheduler.PolynomialLR(optimizer, epochs)]),
    "function within": lambda optimizer, epochs: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer), lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / epochs)], [1]
    ),
    "warmed up": lambda optimizer, epochs: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, epochs - 1)], [1]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES.values(), ids=SCHEDULES)
def test_more_epochs_follow_the_longer_stock_schedule(tmp_path, kind):
    def rates(folder, epochs):
        net, seen = toy.network(), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        handlers = [LrScheduleHandler(kind(optimizer, epochs))]
        engine = toy.trainer(None, net, epochs, optimizer, train_handlers=handlers, checkpoint_dir=folder)
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: seen.append(optimizer.param_groups[0]["lr"]))
        engine.run()
        return seen

    rates(tmp_path / "short", 2)
    assert rates(tmp_path / "short", 4) == rates(tmp_path / "long", 4)[6:]


def test_more_epochs_keep_what_a_handler_did_to_the_schedule(tmp_path):
    def last_rate(epochs, *more):
        net = toy.network()
        optimizer = torch.optim.SGD(net.parameters(), 1e-3)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        handlers = [LrScheduleHandler(scheduler)]
        engine = toy.trainer(None, net, epochs, optimizer, train_handlers=handlers, checkpoint_dir=tmp_path)
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: setattr(scheduler, "gamma", 0.5))
        for engine.state.max_epochs in (epochs, *more):
            engine.run()
        return optimizer.param_groups[0]["lr"]

    assert [last_rate(2), last_rate(3, 4), last_rate(6)] == pytest.approx([0.9e-3 * 0.5**n for n in (1, 3, 5)])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (torch.nn.MSELoss(), torch.nn.L1Loss(), "was MSELoss, now L1Loss"),
        (torch.nn.functional.mse_loss, torch.nn.functional.l1_loss, "was mse_loss, now l1_loss"),
        (partial(torch.nn.functional.mse_loss), partial(torch.nn.functional.l1_loss), "was mse_loss, now l1_loss"),
        (CharbonnierLoss(), PSNRLoss(), "was CharbonnierLoss, now PSNRLoss"),
        (torch.nn.HuberLoss(), torch.nn.HuberLoss(delta=0.5), "loss_function.delta: was 1.0, now 0.5"),
        (DiceCELoss(sigmoid=True), DiceCELoss(sigmoid=True, batch=True), "dice.batch: was False, now True"),
        (BCEWithLogitsLoss(), BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), "pos_weight: was None, now 3"),
        (DiceLoss(sigmoid=True, weight=2), DiceLoss(sigmoid=True, weight=3), "class_weight: was 2, now 3"),
        (DiceLoss(other_act=torch.tanh), DiceLoss(other_act=torch.relu), "other_act: was tanh, now relu"),
        (partial(torch.nn.functional.huber_loss, delta=1), partial(torch.nn.functional.huber_loss, delta=2), "delta"),
    ],
)
def test_a_changed_loss_is_refused(tmp_path, first, second, message):
    toy.trainer(max_epochs=1, loss_function=first, checkpoint_dir=tmp_path).run()
    with pytest.raises(ResumeError, match=message):
        toy.trainer(max_epochs=1, loss_function=second, checkpoint_dir=tmp_path).run()
    longer = toy.trainer(max_epochs=2, loss_function=first, checkpoint_dir=tmp_path)
    longer.run()
    assert longer.state.epoch == 2


def test_a_script_resumes_with_its_loss_compiled_and_an_identity_of_its_own(tmp_path):
    options = {"checkpoint_dir": tmp_path, "identity": {"network_name": "ResidualUNet", "network_args": None}}
    toy.trainer(max_epochs=1, loss_function=torch.nn.MSELoss(), **options).run()
    longer = toy.trainer(max_epochs=2, loss_function=torch.compile(torch.nn.MSELoss(), backend="eager"), **options)
    longer.run()
    assert longer.state.epoch == 2


@pytest.mark.parametrize("kind", [DataLoader, KeyedLoader])
def test_a_changed_torch_seed_is_refused(tmp_path, kind):
    def run(seed):
        net = toy.network()
        torch.manual_seed(seed)
        train(tmp_path, loader=kind(toy.items(), batch_size=4), net=net)

    run(1)
    with pytest.raises(ResumeError, match="seed: was 1, now 2"):
        run(2)


def order_of(seed, loader_seed=None):
    net, seen = toy.network(), []
    torch.manual_seed(seed)
    engine = toy.trainer(KeyedLoader(toy.items(), 4, seed=loader_seed), net)
    engine.add_event_handler(Events.ITERATION_STARTED, lambda e: seen.append(e.state.batch["index"].tolist()))
    engine.run()
    return seen


def test_a_loader_without_a_seed_takes_the_scripts():
    assert order_of(1) != order_of(2) == order_of(1, loader_seed=2)


@pytest.mark.parametrize("trainer_seed", [None, 7])
def test_a_version_1_checkpoint_keeps_the_loaders_former_seed(tmp_path, trainer_seed):
    def start(crash, loader_seed):
        net, seen = toy.network(), []
        options = {"checkpoint_dir": tmp_path, "checkpoint_interval": 1, "seed": trainer_seed}
        engine = toy.trainer(KeyedLoader(toy.items(), 4, seed=loader_seed), net, **options)
        engine.add_event_handler(Events.ITERATION_STARTED, lambda e: seen.append(e.state.batch["index"].tolist()))
        crash_at(engine, crash)
        with contextlib.suppress(Crash):
            engine.run()
        return seen

    start(2, loader_seed=0)
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    del saved["loader_seed"]
    torch.save(saved | {"format_version": 1}, tmp_path / "checkpoint.pt")
    expected = order_of(5, loader_seed=0)
    assert start(4, None) == expected[1:4] and start(None, None) == expected[3:]


@pytest.mark.parametrize("chooser", ["sampler", "wrapper"])
def test_another_fold_of_one_data_set_is_refused(tmp_path, chooser):
    def loader(indices):
        if chooser == "sampler":
            return DataLoader(toy.items(), batch_size=2, sampler=torch.utils.data.SubsetRandomSampler(indices))
        images = [toy.items()[index]["image"] for index in indices]
        return KeyedLoader(ArrayDataset(images, seg=images), 2)

    train(tmp_path, loader=loader([0, 1, 2, 3]))
    train(tmp_path, loader=loader([0, 1, 2, 3]), max_epochs=3)
    with pytest.raises(ResumeError, match="cases within the data set"):
        train(tmp_path, loader=loader([4, 5, 6, 7]))


def thawed_and_averaged(folder, crash=None):
    net = toy.network()
    average = torch.optim.swa_utils.AveragedModel(net)
    net[0].requires_grad_(False)
    engine = toy.trainer(net=net, max_epochs=4, checkpoint_dir=folder, checkpoint_interval=1)
    engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: net.requires_grad_(True))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: average.update_parameters(net))
    crash_at(engine, crash)
    engine.run()
    return torch.cat([toy.weights(net), toy.weights(average)])


def test_a_thawed_layer_and_a_functions_module_are_resumed(tmp_path):
    with pytest.raises(Crash):
        thawed_and_averaged(tmp_path / "killed", crash=8)
    assert torch.equal(thawed_and_averaged(tmp_path / "killed"), thawed_and_averaged(tmp_path / "whole"))


def test_a_layer_that_is_thawed_during_a_run_learns_from_all_ranks(tmp_path):
    for result in launch(2, thawed_and_averaged, tmp_path / "two").ok().results:
        torch.testing.assert_close(result, thawed_and_averaged(tmp_path / "one"))


def test_a_second_call_keeps_what_the_script_has_thawed(tmp_path):
    net = toy.network()
    net[0].requires_grad_(False)
    engine = toy.trainer(net=net, checkpoint_dir=tmp_path)
    engine.run()
    frozen = toy.weights(net[0])
    net.requires_grad_(True)
    engine.state.max_epochs = 3
    engine.run()
    assert not torch.equal(toy.weights(net[0]), frozen)


def test_a_functions_modules_take_no_other_parts_name():
    net, teacher, other = toy.network(), toy.network(), toy.network()
    first = net[0]
    engine = toy.trainer(net=net)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: (first, other))
    parts = find_parts(engine, [teacher], [net])
    assert parts["Sequential.0"] is teacher and parts["Sequential.1"] is other and "Conv2d.0" not in parts


def test_more_epochs_for_two_loose_schedulers_are_refused(tmp_path):
    def run(epochs):
        net = toy.network()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        schedulers = lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.MultiStepLR(optimizer, [epochs + 1])
        handlers = list(map(LrScheduleHandler, schedulers))
        toy.trainer(None, net, epochs, optimizer, train_handlers=handlers, checkpoint_dir=tmp_path).run()

    run(2)
    with pytest.raises(ResumeError, match="several schedulers"):
        run(4)


def test_a_metric_logger_keeps_each_step_once(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, crash=4, train_handlers=[MetricLogger(lambda output: output["loss"].item())])
    log = MetricLogger(lambda output: output["loss"].item())
    train(tmp_path, train_handlers=[log])
    assert [step for step, _ in log.loss] == [1, 2, 3, 4, 5, 6]


def test_a_run_stopped_within_a_window_can_go_on(tmp_path):
    engine = toy.trainer(checkpoint_dir=tmp_path, accumulation_steps=2)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda e: e.terminate())
    engine.run()
    assert not torch.equal(train(tmp_path, max_epochs=3, accumulation_steps=2), toy.weights(toy.network()))


def signal_with_plain_validation_workers(folder):
    faults.signal_at_step(5, signal.SIGTERM)
    net = toy.network()
    evaluator = SupervisedEvaluatorMGPU("cpu", DataLoader(toy.items(2), 1, persistent_workers=True), net)
    train(folder, net=net, max_epochs=3, checkpoint_interval=None, train_handlers=[ValidationHandler(1, evaluator)])


def test_plain_validation_workers_do_not_spoil_a_signal(tmp_path):
    assert launch(1, signal_with_plain_validation_workers, tmp_path).codes == [143]
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["iteration"] == 5


def train_plain_v1(folder, kind, crash=None):
    data = toy.augmented()
    order = {"shuffle": True} if kind == "shuffled" else {"sampler": DistributedSampler(data, num_replicas=1, rank=0)}
    options = {"seed": 3, "max_epochs": 3, "epoch_length": 4, "checkpoint_dir": folder, "checkpoint_interval": 1}
    engine, seen = toy.trainer(DataLoader(data, batch_size=4, **order), **options), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.append(e.state.batch["index"].tolist()))
    crash_at(engine, crash)
    engine.run()
    return {"cases": seen, "weights": toy.weights(engine.module).tolist()}


@pytest.mark.parametrize("kind", ["shuffled", "sampler"])
def test_a_version_1_checkpoint_of_a_plain_loader_goes_on_in_its_order(tmp_path, kind, caplog):
    caplog.set_level("INFO")
    shutil.copy(FIXTURES / "plain_v1" / f"{kind}.pt", tmp_path / "checkpoint.pt")
    expected = json.loads((FIXTURES / "plain_v1" / "expected.json").read_text())[kind]
    with pytest.raises(Crash):
        train_plain_v1(tmp_path, kind, crash=9)
    assert train_plain_v1(tmp_path, kind) == {
        "cases": expected["cases"][8:],
        "weights": pytest.approx(expected["weights"], abs=1e-5),
    }
    assert "WARNING" not in caplog.text
