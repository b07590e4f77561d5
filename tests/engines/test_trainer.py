import inspect
import math

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, MetaTensor
from monai.engines import IterationEvents, SupervisedTrainer
from monai.handlers import MeanDice, from_engine
from monai.transforms import AsDiscreted, RandShiftIntensityd
from torch import nn

from monai_ext.data import KeyedLoader
from monai_ext.engines import SupervisedTrainerMGPU, supervised_trainer_multi_gpu
from monai_ext.engines.parallel import to_channels_last
from monai_ext.errors import NonFiniteError, SettingError
from tests.support import toy


def test_signature():
    parameters = inspect.signature(supervised_trainer_multi_gpu).parameters
    positional = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert " ".join(positional) == (
        "max_epochs train_data_loader network optimizer loss_function device epoch_length non_blocking "
        "iteration_update inferer postprocessing key_train_metric additional_metrics train_handlers amp distributed"
    )
    assert set(inspect.signature(SupervisedTrainer).parameters) <= set(parameters)


@pytest.mark.parametrize("kind", [SupervisedTrainerMGPU, supervised_trainer_multi_gpu])
def test_one_process_equals_stock_in_weights_events_and_metrics(kind):
    def run(build):
        net, events = toy.network(norm=True, dropout=0.2), []
        engine = build(
            device="cpu",
            max_epochs=2,
            train_data_loader=DataLoader(toy.items(), batch_size=4, shuffle=True),
            network=net,
            optimizer=torch.optim.Adam(net.parameters()),
            loss_function=nn.MSELoss(),
            postprocessing=AsDiscreted("pred", threshold=0.0),
            key_train_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        )
        for event in (*Events, *IterationEvents):
            engine.add_event_handler(event, lambda _, event=event: events.append(event))
        assert isinstance(engine, SupervisedTrainer)
        engine.run()
        return toy.weights(net).tolist(), events, engine.state.metrics, engine.state.output[0].keys()

    assert run(kind) == run(SupervisedTrainer)


def test_accumulation_weighs_every_sample_alike():
    """Batches of 3, 3 | 3, 2 | and 3, 3, 3 | 2 against the same samples in single batches."""
    for steps, size in ((2, 6), (3, 9)):
        small = toy.train(loader=DataLoader(toy.items(11), batch_size=3), accumulation_steps=steps)
        torch.testing.assert_close(small, toy.train(loader=DataLoader(toy.items(11), batch_size=size)))


@pytest.mark.parametrize("amp", [False, "fp16"])
def test_clipping_bounds_the_true_gradient(amp):
    net = toy.network()
    before = toy.weights(net)
    options = {"max_epochs": 1, "epoch_length": 1, "max_grad_norm": 0.01, "amp": amp}
    engine = toy.trainer(net=net, optimizer=torch.optim.SGD(net.parameters(), 1.0), **options)
    engine.scaler = engine.scaler and torch.amp.GradScaler("cpu", init_scale=256.0)
    engine.run()
    assert (toy.weights(net) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("amp", "dtype"),
    [(True, torch.float32), ("auto", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
def test_mixed_precision_on_the_cpu(amp, dtype):
    engine, seen = toy.trainer(amp=amp, max_epochs=15), set()
    engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, lambda e: seen.add(e.state.output["pred"].dtype))
    engine.run()
    assert seen == {dtype} and (engine.scaler is not None) == (dtype == torch.float16)
    assert engine.state.output["loss"] < 0.1


def test_an_fp16_overflow_lowers_the_scale_and_is_no_fault():
    engine = toy.trainer(amp="fp16", max_skipped_steps=1, max_epochs=8)
    engine.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    engine.run()
    assert engine.scaler.get_scale() < 2.0**25 and toy.weights(engine.module).isfinite().all()


def test_ema_follows_its_formula():
    engine, history = toy.trainer(ema=0.3), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: history.append(toy.weights(e.module)))
    engine.run()
    mean = history[0]
    for n, value in enumerate(history):
        mean = min(0.3, n / (n + 9)) * (mean - value) + value
    torch.testing.assert_close(toy.weights(engine.ema.network), mean)


@pytest.mark.parametrize(
    "options",
    [
        {"channels_last": True},
        {"compile": True, "compile_kwargs": {"backend": "aot_eager"}},
        {"device": ["cpu", "cpu"]},
    ],
)
def test_wrappers_do_not_change_the_result(options):
    data = [{**item, "image": MetaTensor(item["image"])} for item in toy.items()]
    engine = toy.trainer(KeyedLoader(data, 5), **options)
    engine.run()
    torch.testing.assert_close(toy.weights(engine.module), toy.train(loader=KeyedLoader(data, 5)))
    assert isinstance(engine.state.output["pred"], MetaTensor)
    assert isinstance(engine.net, nn.DataParallel) == (len(engine.devices_) == 2) == ("device" in options)


def test_a_steps_batch_can_be_rebuilt_with_its_batch_transform():
    engine, seen = toy.trainer(batch_transform=RandShiftIntensityd("image", (5, 9), prob=1.0)), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.append(e.state.output["image"]))
    engine.run()
    assert seen[4].mean() > 4 and torch.equal(engine.batch_at(5)["image"], seen[4])


def poisoned(*indices):
    data = toy.items(8)
    for index in indices:
        data[index]["image"][0, 0, 0] = math.nan
    return KeyedLoader(data, 2, shuffle=False)


def test_a_nan_voxel_skips_its_step_and_names_the_cases(caplog):
    trained = toy.train(loader=poisoned(2), net=toy.network(norm=True), ema=0.9)
    clean = KeyedLoader([item for item in toy.items(8) if item["index"] not in (2, 3)], 2, shuffle=False)
    assert torch.equal(trained, toy.train(loader=clean, net=toy.network(norm=True)))
    assert "Step 2 was skipped: its loss is not finite. Cases: case2, case3." in caplog.text


def test_a_non_finite_gradient_never_reaches_the_weights():
    engine = toy.trainer(loss_function=lambda pred, _: (pred * 0).sum().sqrt(), max_skipped_steps=3)
    with pytest.raises(NonFiniteError, match=r"(?s)Step 3 .* gradient is not finite.* 3 in a row"):
        engine.run()
    assert torch.equal(toy.weights(engine.module), toy.weights(toy.network()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amp": "fp8"}, "amp must be one of"),
        ({"accumulation_steps": 0}, "accumulation_steps"),
        ({"time_limit": 5}, "need a checkpoint_dir"),
        ({"distributed": "true"}, "torchrun"),
        ({"ema": 2}, "EMA decay"),
    ],
)
def test_bad_arguments_fail_in_the_constructor(options, message):
    with pytest.raises(SettingError, match=message):
        toy.trainer(**options)


@pytest.mark.parametrize("shape", [(1, 1, 4, 5, 6), (2, 1, 4, 1), (2, 3, 4, 5)])
def test_channels_last_copies_no_image_of_one_channel(shape):
    image = torch.rand(shape)
    ours = to_channels_last(image)
    torchs = image.to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)
    assert torch.equal(ours, image) and ours.stride() == torchs.stride()
    assert (ours.data_ptr() == image.data_ptr()) == (shape[1] == 1)
