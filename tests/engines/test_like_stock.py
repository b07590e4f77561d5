"""Our trainer beside MONAI's, batch by batch."""

import contextlib
import itertools
import multiprocessing

import pytest
import torch
from ignite.engine import Events
from monai.data import CacheDataset, DataLoader, Dataset, DistributedSampler, SmartCacheDataset, ThreadDataLoader
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import SmartCacheHandler, from_engine
from monai.optimizers import Novograd
from monai.transforms import ShiftIntensityd
from torch import nn
from torch.utils import data as torch_data

from monai_ext.data import KeyedLoader
from monai_ext.engines import SupervisedEvaluatorMGPU, SupervisedTrainerMGPU
from monai_ext.engines.views import SampleViews
from monai_ext.errors import ResumeError, SettingError
from tests.support import toy
from tests.support.processes import launch

CASES = toy.items(10)


class Shifting(DataLoader):
    def __iter__(self):
        return ({**batch, "image": batch["image"] + 1} for batch in super().__iter__())


class Picky(DataLoader):
    """Gives fewer batches than its length says."""

    def __iter__(self):
        return (batch for batch in super().__iter__() if 4 not in batch["index"])


class Endless(DataLoader):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class SelfMade(DataLoader):
    def __iter__(self):
        return iter([self.collate_fn(CASES[first::4]) for first in range(4)])


class Twice(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        return (dict(batch) for batch in super().__iter__() for _ in range(2))


class Capped(DataLoader):
    def __len__(self):
        return 2


class Together(torch_data.Dataset):
    def __len__(self):
        return len(CASES)

    def __getitem__(self, index):
        return CASES[index]

    def __getitems__(self, indices):
        return [CASES[index] for index in reversed(indices)]


class ByPair(Together):
    __getitems__ = None

    def __getitem__(self, key):
        return {**CASES[key[0]], "image": CASES[key[0]]["image"] * key[1]}


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(CASES)

    def __len__(self):
        return len(CASES)


class Rotating(torch_data.Sampler):
    """Goes by what `set_epoch` is given, which MONAI never calls on it."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(CASES)

    def __iter__(self):
        return ((index + self.epoch) % len(CASES) for index in range(len(CASES)))


class SelfAdvancing(Rotating):
    def __iter__(self):
        self.epoch += 1
        return iter(list(super().__iter__()))


def doubled(samples):
    return torch_data.default_collate(2 * samples)


def one_of_two(data):
    return DistributedSampler(data, num_replicas=2, rank=1)


LOADERS = {
    "MONAI": lambda **w: DataLoader(CASES, batch_size=4, **w),
    "torch, drop_last": lambda **w: torch_data.DataLoader(CASES, 4, drop_last=True, **w),
    "cache": lambda **w: DataLoader(
        CacheDataset(CASES, ShiftIntensityd("image", 1), progress=False), batch_size=3, **w
    ),
    "collate_fn": lambda **w: DataLoader(CASES, batch_size=4, collate_fn=doubled, **w),
    "list of indices": lambda **w: DataLoader(CASES, batch_size=2, sampler=[7, 7, 1, 3, 0], **w),
    "batch sampler": lambda **w: DataLoader(CASES, batch_sampler=[[0, 9], [4], [1, 2, 3]], **w),
    "DistributedSampler": lambda **w: DataLoader(CASES, batch_size=2, sampler=one_of_two(CASES), **w),
    "own sampler": lambda **w: DataLoader(CASES, batch_size=4, sampler=Rotating(), **w),
    "sampler that counts": lambda **w: DataLoader(CASES, batch_size=4, sampler=SelfAdvancing(), **w),
    "longer __len__": lambda **w: Twice(CASES, batch_size=5, **w),
    "shorter __len__": lambda **w: Capped(CASES, batch_size=2, **w),
    "no batch size": lambda **w: torch_data.DataLoader(list(DataLoader(CASES, batch_size=3)), batch_size=None, **w),
    "__getitems__": lambda **w: torch_data.DataLoader(Together(), 4, **w),
    "keys that are pairs": lambda **w: torch_data.DataLoader(ByPair(), 2, sampler=[(1, 2.0), (5, 3.0), (1, 4.0)], **w),
    "ThreadDataLoader": lambda **w: ThreadDataLoader(CASES, batch_size=4, **w),
    "repeats": lambda **w: ThreadDataLoader(CASES, batch_size=4, repeats=2, **w),
    "thread workers": lambda **w: ThreadDataLoader(CASES, batch_size=4, use_thread_workers=True, **w),
    "changing __iter__": lambda **w: Shifting(CASES, batch_size=4, **w),
    "filtering __iter__": lambda **w: Picky(CASES, batch_size=2, **w),
    "endless __iter__": lambda **w: Endless(CASES, batch_size=4, **w),
    "__iter__ from scratch": lambda **w: SelfMade(CASES, batch_size=3, **w),
    "list": lambda **w: list(DataLoader(CASES, batch_size=4)),
    "iterable data set": lambda **w: torch_data.DataLoader(Stream(), 4, **w),
}


def each_epoch(change):
    return lambda engine: engine.add_event_handler(Events.EPOCH_STARTED, lambda: change(engine, engine.state.epoch))


def switch(engine, epoch):
    if epoch > 1:
        engine.set_data(DataLoader(CASES[epoch:], batch_size=3))


def cut_short(engine):
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: engine.terminate_epoch())


def set_next_epoch(engine):
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.data_loader.sampler.set_epoch(engine.state.epoch))


HANDLERS = {
    "set_epoch afterwards": set_next_epoch,
    "a look at a batch": each_epoch(lambda e, n: next(iter(e.data_loader))),
    "set_epoch": each_epoch(lambda e, n: e.data_loader.sampler.set_epoch(n)),
    "batch size": each_epoch(lambda e, n: setattr(e.data_loader.batch_sampler, "batch_size", 5 - n)),
    "transform": each_epoch(lambda e, n: setattr(e.data_loader.dataset, "transform", ShiftIntensityd("image", n))),
    "cases": each_epoch(lambda e, n: setattr(e.data_loader.dataset, "data", CASES[n:] + CASES[:n])),
    "collate_fn": each_epoch(lambda e, n: setattr(e.data_loader, "collate_fn", doubled) if n > 1 else None),
    "set_data": each_epoch(switch),
    "terminate_epoch": cut_short,
}
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
    "Adam": torch.optim.Adam,
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "RMSprop": torch.optim.RMSprop,
    "Adagrad": torch.optim.Adagrad,
    "Novograd": Novograd,
}


class Killed(Exception):
    pass


def kill():
    raise Killed


def train(kind, loader, seen, handler=None, optimizer=OPTIMIZERS["SGD"], kill_at=None, **options):
    """Note each step's epoch, images and loss in `seen`, and return the weights."""
    net = toy.network(norm=True)
    parts = {"network": net, "optimizer": optimizer(net.parameters()), "loss_function": nn.MSELoss()}
    engine = kind(device="cpu", max_epochs=3, train_data_loader=loader, **parts, **{"decollate": False, **options})

    @engine.on(Events.ITERATION_COMPLETED)
    def note(engine):
        state = engine.state
        seen[state.iteration] = state.epoch, state.output["image"].tolist(), state.output["loss"].item()

    if handler:
        handler(engine)
    if kill_at:
        engine.add_event_handler(Events.ITERATION_STARTED(once=kill_at), kill)
    with contextlib.suppress(Killed):
        engine.run()
    return toy.weights(net).tolist()


def compare(make_loader, mode, folder, **options):
    stock, ours = {}, {}
    expected = train(SupervisedTrainer, make_loader(), stock, **options)
    if mode != "left alone":
        options |= {"seed": 1} if mode == "keyed" else {"checkpoint_dir": folder, "checkpoint_interval": 1}
    for kill_at in (3, 4, 6) if mode == "resumed" else ():
        train(SupervisedTrainerMGPU, make_loader(), ours, kill_at=kill_at, **options)
    weights = train(SupervisedTrainerMGPU, make_loader(), ours, **options)
    assert len(stock) >= 6 and ours == stock and weights == expected


@pytest.mark.filterwarnings("ignore:Data iterator can not provide", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("mode", "workers"), [("left alone", 0), ("keyed", 0), ("keyed", 1), ("resumed", 0), ("resumed", 1)]
)
@pytest.mark.parametrize("name", LOADERS)
def test_loaders(name, mode, workers, tmp_path, caplog):
    if name == "iterable data set" and mode == "resumed":
        train(SupervisedTrainerMGPU, LOADERS[name](), {}, checkpoint_dir=tmp_path)
        assert "This DataLoader is a stream" in caplog.text
    else:
        compare(lambda: LOADERS[name](num_workers=workers), mode, tmp_path)
        assert "may not be exact" not in caplog.text


@pytest.mark.parametrize("epoch_length", [2, 5])
@pytest.mark.parametrize("name", ["MONAI", "DistributedSampler", "repeats", "changing __iter__"])
def test_epochs_that_are_not_passes(name, epoch_length, tmp_path):
    compare(LOADERS[name], "resumed", tmp_path, epoch_length=epoch_length)


@pytest.mark.parametrize(("mode", "workers"), [("keyed", 0), ("keyed", 1), ("resumed", 0)])
@pytest.mark.parametrize("name", HANDLERS)
def test_a_handlers_changes(name, mode, workers, tmp_path):
    def make_loader():
        return DataLoader(Dataset(CASES), batch_size=4, sampler=Rotating(), num_workers=workers)

    compare(make_loader, mode, tmp_path, handler=HANDLERS[name])


@pytest.mark.parametrize("mode", ["left alone", "resumed"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name, mode, tmp_path):
    compare(LOADERS["MONAI"], mode, tmp_path, optimizer=OPTIMIZERS[name])


def test_amp_true_is_off_on_a_cpu(tmp_path):
    with pytest.warns(UserWarning, match="CUDA is not available"):  # MONAI's
        compare(LOADERS["MONAI"], "resumed", tmp_path, amp=True)


SHUFFLING = {
    "shuffle": lambda **w: DataLoader(CASES, batch_size=4, shuffle=True, **w),
    "own generator": lambda **w: DataLoader(CASES, batch_size=4, shuffle=True, generator=torch.Generator(), **w),
    "inner DistributedSampler": lambda **w: DataLoader(
        CASES, batch_sampler=torch_data.BatchSampler(DistributedSampler(CASES, num_replicas=1, rank=0), 4, False), **w
    ),
    "subset": lambda **w: DataLoader(CASES, batch_size=2, sampler=torch_data.SubsetRandomSampler([1, 3, 5, 6, 9]), **w),
    "weighted": lambda **w: DataLoader(
        CASES, batch_size=2, sampler=torch_data.WeightedRandomSampler([1, 2, 0, 1, 3, 1], 5, False), **w
    ),
    "repeats": lambda **w: ThreadDataLoader(CASES, batch_size=5, shuffle=True, repeats=2, **w),
}


@pytest.mark.parametrize("name", SHUFFLING)
def test_random_samplers_draw_other_orders_of_the_same_cases(name, tmp_path, caplog):
    def passes(seen):
        images = [image for _, batch, _ in seen.values() for image in batch]
        return [len(batch) for _, batch, _ in seen.values()], set(map(str, images))

    stock, whole, resumed = {}, {}, {}
    train(SupervisedTrainer, SHUFFLING[name](), stock)
    train(SupervisedTrainerMGPU, SHUFFLING[name](), whole, seed=1)
    for kill_at, workers in ((2, 0), (4, 1), (None, 0)):
        options = {"seed": 1, "checkpoint_dir": tmp_path, "checkpoint_interval": 1, "kill_at": kill_at}
        train(SupervisedTrainerMGPU, SHUFFLING[name](num_workers=workers), resumed, **options)
    assert resumed == whole and passes(whole) == passes(stock)
    orders = [str([step[1] for step in steps]) for _, steps in itertools.groupby(whole.values(), lambda step: step[0])]
    assert len(set(orders)) == 3 and "may not be exact" not in caplog.text


def test_a_change_that_a_resume_cannot_repeat_is_named(tmp_path, caplog):
    def shrink_once(engine):
        sampler = engine.data_loader.batch_sampler
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: setattr(sampler, "batch_size", 3))

    for kill_at in (6, None):
        options = {"checkpoint_dir": tmp_path, "checkpoint_interval": 1, "kill_at": kill_at}
        train(SupervisedTrainerMGPU, LOADERS["MONAI"](), {}, shrink_once, **options)
    assert "The loader is not as it was at the checkpoint" in caplog.text


def indices_on_ranks(name):
    engine, seen = toy.trainer(LOADERS[name](), max_epochs=1), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.append(e.state.batch["image"].tolist()))
    engine.run()
    return seen


def test_an_own_iter_serves_each_rank_or_is_refused_by_name():
    first, second = launch(2, indices_on_ranks, "changing __iter__").ok().results
    assert [first[0], second[0], first[1]] == [batch["image"].tolist() for batch in LOADERS["changing __iter__"]()]
    outcome = launch(2, indices_on_ranks, "__iter__ from scratch")
    assert all(outcome.codes) and "SelfMade.__iter__ does not use DataLoader's" in outcome.log


def train_on_global_batches_of_four(folder, size, kill_at):
    options = {"seed": 1, "checkpoint_dir": folder, "checkpoint_interval": 1, "kill_at": kill_at}
    train(SupervisedTrainerMGPU, DataLoader(CASES[:8], batch_size=4 // size, shuffle=True), {}, **options)


def test_a_plain_loader_resumes_on_other_ranks_only_with_the_same_global_batch(tmp_path):
    train_on_global_batches_of_four(tmp_path, 1, 4)
    log = launch(2, train_on_global_batches_of_four, tmp_path, 1, None).log
    assert "was 1, and is now 2" in log and "from 4 to 8" in log
    log = launch(2, train_on_global_batches_of_four, tmp_path, 2, None).ok().log
    assert "Resuming from step 3" in log and "may not be exact" not in log


@pytest.mark.parametrize("epoch_length", [None, 1])
@pytest.mark.parametrize("name", ["MONAI", "longer __len__", "shorter __len__"])
def test_evaluators_see_the_same_batches(name, epoch_length):
    def batches(kind):
        seen, loader = [], LOADERS[name](num_workers=1, persistent_workers=True)
        engine = kind("cpu", loader, toy.network(), decollate=False)
        engine.state.epoch_length = epoch_length or engine.state.epoch_length
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.append(e.state.batch["index"].tolist()))
        others = set(multiprocessing.active_children())
        engine.run()
        engine.run()
        left = set(multiprocessing.active_children()) - others
        loader._iterator = None  # ends torch's own worker; the garbage collector would wait five seconds for it
        return seen, left

    assert batches(SupervisedEvaluatorMGPU) == (batches(SupervisedEvaluator)[0], set())


def cases_of_a_split_pass():
    engine, seen = SupervisedEvaluatorMGPU("cpu", Twice(CASES, batch_size=2), toy.network(), decollate=False), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.extend(e.state.batch["index"].tolist()))
    engine.run()
    return seen


def test_ranks_evaluate_all_that_a_longer_loader_gives():
    first, second = launch(2, cases_of_a_split_pass).ok().results
    assert first + second == cases_of_a_split_pass() and len(first + second) == 20


def test_a_smart_cache_replaces_its_cases_behind_workers():
    dataset, seen = SmartCacheDataset(CASES, ShiftIntensityd("image", 1), 0.5, 4, progress=False), set()
    engine = toy.trainer(
        KeyedLoader(dataset, 2, num_workers=1), max_epochs=4, train_handlers=[SmartCacheHandler(dataset)]
    )
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.update(map(int, e.state.batch["index"])))
    engine.run()
    assert seen == set(range(10))


def test_a_script_without_logging_is_told_of_other_draws_and_of_a_resume(tmp_path, caplog):
    for kill_at in (4, None):
        train(
            SupervisedTrainerMGPU,
            LOADERS["MONAI"](),
            {},
            HANDLERS["set_data"],
            kill_at=kill_at,
            checkpoint_dir=tmp_path,
        )
    assert {record.levelname for record in caplog.records if record.name == "monai_ext.job"} == {"WARNING"}
    assert caplog.text.count("MONAI's trainer would draw others") == 2 and "Resuming from step 3" in caplog.text


def test_lazy_layers_are_refused_by_name(tmp_path):
    with pytest.raises(ResumeError, match=r"network\.weight is of a lazy layer"):
        toy.trainer(net=nn.LazyConv2d(1, 1), checkpoint_dir=tmp_path).run()


def test_threads_that_are_not_used_are_mentioned_once(caplog):
    evaluator = SupervisedEvaluatorMGPU("cpu", LOADERS["thread workers"](num_workers=1), toy.network())
    evaluator.run()
    evaluator.run()
    assert caplog.text.count("batches are loaded between the steps") == 1
    train(SupervisedTrainerMGPU, LOADERS["ThreadDataLoader"](), {}, seed=1)
    assert caplog.text.count("batches are loaded between the steps") == 2


def step_with_closure(engine, batch):
    def closure():
        engine.optimizer.zero_grad()
        loss = engine.loss_function(engine.network(batch["image"]), batch["label"])
        loss.backward()
        return loss

    return {"image": batch["image"], "loss": engine.optimizer.step(closure)}


def test_lbfgs_is_refused_with_a_fix_that_works(tmp_path):
    def lbfgs(parameters):
        return torch.optim.LBFGS(parameters, 0.1, max_iter=2)

    with pytest.raises(SettingError, match=r"LBFGS needs a closure.*iteration_update"):
        train(SupervisedTrainerMGPU, LOADERS["MONAI"](), {}, optimizer=lbfgs)
    compare(LOADERS["MONAI"], "resumed", tmp_path, optimizer=lbfgs, iteration_update=step_with_closure)


def test_views_read_as_monais_decollated_output():
    def outputs(kind, **options):
        found = []
        read = (from_engine(["loss"], first=True), from_engine(["pred"]), len)
        net = toy.network()
        parts = {"network": net, "optimizer": torch.optim.Adam(net.parameters()), "loss_function": nn.MSELoss()}
        engine = kind(device="cpu", max_epochs=1, train_data_loader=LOADERS["MONAI"](), **parts, **options)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: found.append([f(e.state.output) for f in read]))
        engine.run()
        return found

    torch.testing.assert_close(outputs(SupervisedTrainerMGPU, decollate="views"), outputs(SupervisedTrainer))


def test_views_change_as_the_batchs_dictionary_does():
    plain = {"image": torch.zeros(2, 1), "label": torch.ones(2, 1), "pred": torch.ones(2, 1)}
    views = SampleViews(dict(plain))
    for output in (plain, views):
        assert output.pop("label").shape == (2, 1) and output.pop("label", 7) == 7
        del output["pred"]
        output.update({"a": torch.arange(2)}, b=1)
        assert output.setdefault("b", 2) == 1 and output.setdefault("c", 3) == 3
    torch.testing.assert_close(dict(views), plain)
    torch.testing.assert_close(views[1], {"image": torch.zeros(1), "a": torch.tensor(1), "b": 1, "c": 3})
