"""A second network with its own optimizer, held to a GAN's loop in plain torch."""

import csv
import math
from functools import partial

import pytest
import torch
from ignite.engine import Events
from monai.handlers import LrScheduleHandler, from_engine
from monai.utils import ensure_tuple
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss
from torch.utils.checkpoint import checkpoint

from monai_ext.data import KeyedLoader
from monai_ext.engines import Companion
from monai_ext.errors import ResumeError, SettingError
from monai_ext.handlers import HistoryHandler
from monai_ext.losses import DiscriminatorLoss, GeneratorLoss, WeightedLosses
from monai_ext.runtime import Runtime
from tests.engines.test_resume import Crash, crash_at
from tests.support import toy
from tests.support.processes import launch

LOGGED = ["loss_pixel", "loss_adversarial", "loss_critic", "loss_critic_real", "loss_critic_fake"]


def make_critic(seed=2, spectral=True):
    torch.manual_seed(seed)
    first = nn.Conv2d(1, 4, 3)
    return nn.Sequential(nn.utils.spectral_norm(first) if spectral else first, nn.Tanh(), nn.Conv2d(4, 1, 1))


def gan(critic=None, rate=0.05, name="critic", critic_loss=None, **options):
    critic = critic or make_critic()
    companion = Companion(name, critic, torch.optim.Adam(critic.parameters(), rate), critic_loss or DiscriminatorLoss())
    loss = WeightedLosses({"pixel": nn.L1Loss(), "adversarial": GeneratorLoss(critic)}, {"adversarial": 0.3})
    return toy.trainer(**{"loss_function": loss, "companions": [companion], **options})


def both(engine):
    return torch.cat([toy.weights(engine.module), toy.weights(engine.companions[0].network)])


def finished(engine):
    engine.run()
    return engine


def verdict(logits, value):
    return binary_cross_entropy_with_logits(logits, torch.full_like(logits, value))


@pytest.mark.parametrize("decollate", [False, True, "views"])
def test_weights_and_logs_are_those_of_a_plain_loop(decollate, tmp_path):
    net, critic, loader, expected = (
        toy.network(),
        make_critic(),
        KeyedLoader(toy.augmented(), 4, seed=3, drop_last=True),
        [],
    )
    ours, theirs = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), torch.optim.Adam(critic.parameters(), 0.05)
    for batch in map(loader.batch_at, range(6)):
        pred = net(batch["image"])
        pixel, fooled = l1_loss(pred, batch["label"]), 0.3 * verdict(critic(pred), 1)
        ours.zero_grad()
        (pixel + fooled).backward()
        ours.step()
        theirs.zero_grad()
        real, fake = verdict(critic(batch["label"]), 1), verdict(critic(pred.detach()), 0)
        (real + fake).backward()
        theirs.step()
        expected.append([loss.item() for loss in (pixel + fooled, pixel, fooled, real + fake, real, fake)])

    engine = gan(loader=loader, decollate=decollate, train_handlers=[HistoryHandler(tmp_path, tensorboard=False)])
    engine.run()
    torch.testing.assert_close(both(engine), torch.cat([toy.weights(net), toy.weights(critic)]))
    rows = csv.DictReader((tmp_path / "train.csv").read_text().splitlines())
    torch.testing.assert_close(
        [[float(row[key]) for key in ("loss", *LOGGED)] for row in rows], expected, atol=1e-5, rtol=0
    )
    assert float(ensure_tuple(from_engine("loss_critic", first=True)(engine.state.output))[0]) == pytest.approx(
        expected[-1][3]
    )


def test_a_loss_trains_only_its_own_optimizers_parameters():
    """As where a companion's loss calls another network, or has layers in common with the trainer's."""

    def trained(is_meddling):
        net, critic, head = toy.network(), make_critic(spectral=False), nn.Conv2d(1, 1, 1)
        seen = nn.Sequential(net, critic, head) if is_meddling else head
        third = Companion("head", seen, torch.optim.SGD(head.parameters(), 0.1), lambda own, batch: own(batch["image"]))
        companions = [*gan(critic).companions, third]
        return both(finished(gan(critic, net=net, companions=companions, max_epochs=1)))

    assert torch.equal(trained(True), trained(False))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_companion_may_recompute_its_activations(reentrant):
    def trained(call):
        critic = make_critic(spectral=False)
        return both(finished(gan(critic, loss_function=lambda pred, _: call(critic, pred), max_epochs=1)))

    assert torch.equal(trained(partial(checkpoint, use_reentrant=reentrant)), trained(nn.Module.__call__))


def train_in_parts(batch_size, accumulation_steps, spectral):
    critic, logged = make_critic(2 + Runtime().world.rank, spectral), []
    options = {"max_epochs": 1, "epoch_length": 3 * accumulation_steps, "accumulation_steps": accumulation_steps}
    engine = gan(critic, loader=KeyedLoader(toy.augmented(13), batch_size), **options)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: logged.extend(e.state.output[k] for k in LOGGED))
    engine.run()
    return both(engine), torch.stack(logged)


def test_accumulation_equals_a_larger_batch():
    torch.testing.assert_close(train_in_parts(3, 2, False)[0], train_in_parts(6, 1, False)[0])


def test_ranks_with_uneven_shares_and_other_initial_weights_agree_with_one_process():
    for result in launch(3, train_in_parts, 5, 2, True).ok().results:
        torch.testing.assert_close(result, train_in_parts(5, 2, True), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("culprit", ["loss", "gradient"])
def test_a_companions_fault_reaches_no_network(culprit, caplog):
    def faulty(critic, batch):
        logits = critic(batch["pred"])
        return logits * math.nan if culprit == "loss" else (logits * 0).sqrt()

    engine = gan(critic_loss=faulty, net=toy.network(norm=True), max_epochs=1)
    before = both(engine)
    engine.run()
    assert torch.equal(both(engine), before) and caplog.text.count(f"its {culprit} is not finite") == 3


def resumable(folder, crash=None, **options):
    engine = gan(checkpoint_dir=folder, checkpoint_interval=2, accumulation_steps=2, epoch_length=6, **options)
    LrScheduleHandler(torch.optim.lr_scheduler.StepLR(engine.companions[0].optimizer, 1, 0.5)).attach(engine)
    crash_at(engine, crash)
    engine.run()
    return both(engine)


@pytest.mark.parametrize("amp", [False, "fp16"])
def test_resume(amp, tmp_path):
    for step in (3, 9):
        with pytest.raises(Crash):
            resumable(tmp_path / "cut", step, amp=amp)
    whole = resumable(tmp_path / "whole", amp=amp)
    assert torch.equal(resumable(tmp_path / "cut", amp=amp), whole) and not torch.equal(whole, both(gan()))


def test_a_resume_with_other_companions_is_refused(tmp_path):
    resumable(tmp_path)
    with pytest.raises(ResumeError, match=r"critic: learning_rate: was 0\.05, now 0\.1"):
        resumable(tmp_path, rate=0.1)
    with pytest.raises(ResumeError, match="companions: was critic, now judge"):
        resumable(tmp_path, name="judge")


def test_what_would_be_confused_is_refused():
    net, critic = toy.network(), make_critic()
    shared = torch.optim.SGD([*net.parameters(), *critic.parameters()], 0.1)
    with pytest.raises(SettingError, match="optimizer of critic shares parameters"):
        gan(critic, net=net, optimizer=shared)
    with pytest.raises(SettingError, match="a name of its own"):
        toy.trainer(companions=[*gan().companions, *gan().companions])
    with pytest.raises(SettingError, match="both logged as loss_pixel"):
        gan(name="pixel").run()


def test_a_term_that_starts_late_is_said_to_have_no_column(tmp_path, caplog):
    def loss(pred, label):
        return dict.fromkeys(["early", "late"][: engine.state.iteration], l1_loss(pred, label))

    engine = toy.trainer(loss_function=loss, train_handlers=[HistoryHandler(tmp_path, tensorboard=False)])
    engine.run()
    assert caplog.text.count("has no column for loss_late") == 1


def train_with_a_term_on_one_rank():
    terms = ["a", "b"][: 1 + Runtime().world.rank]
    toy.train(loss_function=lambda pred, label: dict.fromkeys(terms, l1_loss(pred, label)))


def test_terms_that_differ_by_rank_are_refused():
    outcome = launch(2, train_with_a_term_on_one_rank)
    assert outcome.codes == [1, 1] and "Give each term every time" in outcome.log
