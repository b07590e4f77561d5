import math
import sys
from functools import partial

import pytest
import torch
from ignite.engine import Events
from ignite.metrics import Accuracy, EpochMetric, Precision
from monai.data import DataLoader, DistributedSampler, PersistentDataset, partition_dataset
from monai.handlers import MeanDice, MetricsSaver, StatsHandler, TensorBoardStatsHandler, from_engine
from monai.transforms import AsDiscreted, Compose, Lambda, RandGaussianNoised
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import Subset, random_split

from monai_ext.data import KeyedLoader, share_cache
from monai_ext.data.sampler import block
from monai_ext.engines import SupervisedEvaluatorMGPU
from monai_ext.errors import SettingError
from monai_ext.metrics import LabelScores
from monai_ext.runtime import Runtime
from tests.support import toy
from tests.support.processes import launch, torchrun_two


class ScaledLoss(nn.Module):
    """Has a parameter that DDP does not know about."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, pred, target):
        return (pred * self.scale - target).square()


def train_uneven(norm):
    net, loss, losses = toy.network(norm=norm), ScaledLoss(), []
    optimizer = torch.optim.SGD([*net.parameters(), loss.scale], 0.1)
    options = {"optimizer": optimizer, "loss_function": loss, "sync_batch_norm": norm, "accumulation_steps": 2}
    engine = toy.trainer(KeyedLoader(toy.augmented(13), 5), net, **options)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: losses.append(e.state.output["loss"].item()))
    engine.run()
    return torch.cat([toy.weights(net), toy.weights(loss), torch.tensor(losses)])


@pytest.mark.parametrize(("size", "norm"), [(2, False), (3, False), (3, True)])
def test_ranks_agree_with_one_process_in_weights_and_logged_loss(size, norm):
    for result in launch(size, train_uneven, norm).ok().results:
        torch.testing.assert_close(result, train_uneven(norm), atol=2e-6, rtol=1e-5)


class Own(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def train_plain(kind):
    world, data, seen = Runtime().world, toy.items(11), []
    torch.manual_seed(world.rank)
    own_generator = torch.Generator().manual_seed(world.rank)
    loader = {
        "ordered": lambda: DataLoader(data, batch_size=2),
        "shuffled": lambda: DataLoader(data, batch_size=1, shuffle=True),
        "sampler": lambda: DataLoader(data[:8], batch_size=2, sampler=DistributedSampler(data[:8])),
        "partitioned": lambda: DataLoader(partition_dataset(data[:8], num_partitions=world.size)[world.rank]),
        "own class": lambda: DataLoader(Own(data[world.rank : 8 : 2])),
        "own sampler": lambda: DataLoader(data, sampler=range(world.rank, 8, 2)),
        "reversed": lambda: DataLoader(data[:: 1 - 2 * world.rank]),
        "list": lambda: list(DataLoader(data[:8], batch_size=2)),
        "own subset": lambda: DataLoader(Subset(data, range(world.rank, 8, 2))),
        "random split": lambda: DataLoader(random_split(data, [8, 3], own_generator)[0]),
        "random indices": lambda: DataLoader(data, sampler=torch.randperm(11, generator=own_generator)[:8].tolist()),
        "stream": lambda: iter(DataLoader(data)),
        "unsorted": lambda: DataLoader([f"/scans/{i}.nii" for i in range(4)][:: 1 - 2 * world.rank]),
    }[kind]()
    engine = toy.trainer(loader, max_epochs=1)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: seen.extend(e.state.batch["index"].tolist()))
    engine.run()
    return seen, toy.weights(engine.module)


def test_a_plain_loader_trains_like_one_with_the_global_batch():
    """Six batches on four ranks: the last step has a short batch and two fillers."""
    expected = toy.train(loader=DataLoader(toy.items(11), batch_size=8), max_epochs=1)
    torch.testing.assert_close(launch(4, train_plain, "ordered").ok().results[0][1], expected)


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        ("shuffled", 11),
        ("sampler", 8),
        ("partitioned", 8),
        ("list", 8),
        ("own class", 8),
        ("own sampler", 8),
        ("own subset", 8),
    ],
)
def test_plain_loaders_are_shared_out_once(kind, count):
    (first, _), (second, _) = launch(2, train_plain, kind).ok().results
    assert sorted((first + second)[:count]) == list(range(count))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("stream", "shard_data=False"),
        ("unsorted", "Sort the file list"),
        ("reversed", "same order"),
        ("random split", "seed the split"),
        ("random indices", "seed the split"),
    ],
)
def test_data_that_cannot_be_shared_out_is_refused(kind, message):
    outcome = launch(2, train_plain, kind)
    assert outcome.codes == [1, 1] and message in outcome.logs[0]


def count_reductions():
    engine, calls = toy.trainer(max_epochs=1, epoch_length=7, accumulation_steps=3), []
    engine.net.register_comm_hook(
        None, lambda _, bucket: calls.append(engine.state.iteration) or allreduce_hook(None, bucket)
    )
    engine.run()
    return calls


def test_gradients_travel_once_per_window():
    assert launch(2, count_reductions).ok().results == [[3, 6, 7]] * 2


def stop_on_one_rank(event):
    engine = toy.trainer(max_epochs=5)
    if engine.world.rank == 1:
        engine.add_event_handler(getattr(Events, event)(once=2), lambda e: e.terminate())
    engine.run()
    return engine.state.iteration


@pytest.mark.parametrize(("event", "step"), [("ITERATION_COMPLETED", 2), ("EPOCH_COMPLETED", 6)])
def test_one_ranks_early_stop_stops_all(event, step):
    assert launch(3, stop_on_one_rank, event).ok().results == [step] * 3


def train_poisoned(indices, folder):
    data = toy.items(12)
    for index in indices:
        data[index]["image"][0, 0, 0] = math.nan
    options = {"max_skipped_steps": 3, "checkpoint_dir": folder, "checkpoint_interval": 1}
    return toy.train(loader=KeyedLoader(data, 3, shuffle=False), net=toy.network(norm=True), **options)


def test_all_ranks_skip_a_nan_together(tmp_path):
    outcome = launch(3, train_poisoned, [5], tmp_path).ok()
    assert all(result.isfinite().all() for result in outcome.results)
    assert outcome.log.count("Step 2 was skipped: its loss is not finite. Cases: case5.") == 1


@pytest.mark.parametrize("size", [1, 3])
def test_nans_in_a_row_stop_the_run_with_a_sound_checkpoint(tmp_path, size):
    outcome = launch(size, train_poisoned, [5, 8, 11], tmp_path)
    assert outcome.codes == [1] * size and "3 in a row" in outcome.logs[0] and "case11" in outcome.logs[0]
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["iteration"] == 3 and all(value.isfinite().all() for value in saved["network"].values())


def train_with_stock_loggers(folder):
    loss = from_engine(["loss"], first=True)
    handlers = [StatsHandler(output_transform=loss), TensorBoardStatsHandler(log_dir=folder, output_transform=loss)]
    toy.train(max_epochs=1, decollate=True, train_handlers=handlers)
    handlers[1].close()


def test_stock_loggers_log_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    outcome = launch(2, train_with_stock_loggers, str(tmp_path)).ok()
    assert "Iter: 2/3" in outcome.logs[0] and "Iter" not in outcome.logs[1]
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("Loss")] == [1, 2, 3]


def evaluate(count, kind, folder):
    world, data, net = Runtime().world, toy.items(count), toy.network(norm=True)
    net[1].running_mean += world.rank
    loader = {
        "keyed": lambda: KeyedLoader(data),
        "plain": lambda: DataLoader(data, batch_size=2),
        "own class": lambda: DataLoader(Own([data[i] for i in block(count, world.rank, world.size)])),
        "own sampler": lambda: DataLoader(data, sampler=block(count, world.rank, world.size)),
        "padded": lambda: DataLoader(data, sampler=DistributedSampler(data, shuffle=False) if world.size > 1 else None),
    }[kind]()
    pair, ours = from_engine(["pred", "label"]), LabelScores({"bright": 1})

    def flat(output):
        return tuple(torch.stack(side).flatten().long() for side in pair(output))

    engine = SupervisedEvaluatorMGPU(
        "cpu",
        loader,
        net,
        postprocessing=AsDiscreted("pred", threshold=0.0),
        key_val_metric={"stock": MeanDice(output_transform=pair)},
        additional_metrics={
            "ours": ours,
            "accuracy": Accuracy(flat),
            "precise": Precision(flat),
            "sum": EpochMetric(lambda pred, _: float(pred.sum()), flat),
        },
        val_handlers=[
            MetricsSaver(folder, "stock", "stock", lambda batch: [{"filename_or_obj": item["name"]} for item in batch])
        ],
    )
    for epoch in (1, 2):
        engine.run(epoch)
    return engine.state.metrics, ours.rows(), engine.state.epoch


@pytest.mark.parametrize(
    ("count", "kind"), [(5, "keyed"), (2, "keyed"), (3, "plain"), (5, "padded"), (6, "own class"), (6, "own sampler")]
)
def test_each_case_counts_once(tmp_path, count, kind):
    expected = evaluate(count, kind, str(tmp_path / "one"))
    assert expected[0]["ours"] == pytest.approx(expected[0]["stock"]) and len(expected[1]) == count
    for metrics, rows, epoch in launch(3, evaluate, count, kind, str(tmp_path / "three")).ok().results:
        assert metrics == pytest.approx(expected[0]) and (rows, epoch) == expected[1:]
    assert (tmp_path / "three" / "stock_raw.csv").read_text() == (tmp_path / "one" / "stock_raw.csv").read_text()


class TwoHeads(nn.Module):
    """`spare` is never used, and `rare` only for case 3."""

    def __init__(self, body=None):
        super().__init__()
        self.body, self.rare, self.spare = body or toy.network(), nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)

    def forward(self, images):
        is_rare = (images == toy.items()[3]["image"]).flatten(1).all(1).view(-1, 1, 1, 1)
        body = self.body(images)
        return body + (is_rare * self.rare(body) if is_rare.any() else 0)


def train_two_heads(**options):
    net = TwoHeads()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.5)
    return toy.train(
        loader=KeyedLoader(toy.items(), 4), net=net, optimizer=optimizer, optim_set_to_none=True, **options
    )


@pytest.mark.parametrize("options", [{}, {"accumulation_steps": 2}, {"ddp_kwargs": {"find_unused_parameters": True}}])
def test_unused_heads_train_as_in_one_process(options):
    for result in launch(2, train_two_heads, **options).ok().results:
        torch.testing.assert_close(result, train_two_heads(**options))


def train_rare_head(how):
    Runtime(timeout=30)
    torch.manual_seed(0)
    wide = [nn.Conv2d(8, 600, 1), nn.Conv2d(600, 600, 1), nn.Conv2d(600, 1, 1)]  # more than one of DDP's buckets
    net = TwoHeads(nn.Sequential(nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8), *wide) if how == "sync_batch_norm" else None)
    net.rare.requires_grad_(how != "unfrozen later")
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    engine = toy.trainer(KeyedLoader(toy.items(), 4), net, optimizer=optimizer, sync_batch_norm=True)
    engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: net.rare.requires_grad_(True))
    engine.run()
    return toy.weights(net)


@pytest.mark.parametrize("how", ["sync_batch_norm", "unfrozen later"])
def test_a_head_that_one_rank_uses_keeps_the_collectives_in_step(how):
    for result in launch(2, train_rare_head, how).ok().results:
        torch.testing.assert_close(result, train_rare_head(how))


def own_step(engine, batch):
    engine.loss_function(engine.network(batch["image"]), batch["label"]).backward()


def test_an_unused_head_in_an_own_step_names_ddp_kwargs():
    outcome = launch(2, train_two_heads, iteration_update=own_step)
    assert all(outcome.codes) and "ddp_kwargs={'find_unused_parameters': True}" in outcome.log


def load_noted(case, folder):
    with open(folder / "loads", "a") as file:
        file.write(f"{case['index']}\n")
    return toy.items(37)[case["index"]]


def train_on_shared_cache(folder):
    transform = Compose([Lambda(partial(load_noted, folder=folder)), RandGaussianNoised("image", 1.0)])
    dataset = PersistentDataset([{"index": index} for index in range(37)], transform, folder / "cache")
    return toy.train(loader=KeyedLoader(share_cache(dataset), 4))


def test_a_shared_cache_loads_each_case_once_per_node(tmp_path):
    (tmp_path / "one").mkdir()
    for result in launch(2, train_on_shared_cache, tmp_path).ok().results:
        torch.testing.assert_close(result, train_on_shared_cache(tmp_path / "one"))
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == list(range(37))
    with pytest.raises(SettingError, match="needs a PersistentDataset"):
        share_cache(toy.augmented())


STARVED_AT_EXIT = """
import os, sys, threading, torch
from monai_ext.runtime import Runtime

world = Runtime("cpu").world
kept = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, [min(os.sched_getaffinity(0))])
    if thread != threading.get_native_id():
        os.setpriority(os.PRIO_PROCESS, thread, 19)
sys.setswitchinterval(0.5)
world.sum([0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")
def test_a_rank_exits_cleanly_while_gloos_threads_lag(tmp_path):
    (tmp_path / "job.py").write_text(STARVED_AT_EXIT)
    code, log = torchrun_two(tmp_path / "job.py")
    assert code == 0, log
