import json
import logging
from functools import partial

from ignite.engine import Events
from PIL import Image

from monai_ext.engines import SupervisedTrainerMGPU
from monai_ext.reports.figures import as_text
from monai_ext.utils import warning_log
from tests.support import bundles, faults

SHORT = {"max_epochs": 2, "epoch_length": 2, "val_interval": 1, **bundles.TINY["segmentation"].settings}
logger = logging.getLogger("monai_ext.datasets.test")


def warn_on_rank_1_and_die():
    def warn():
        logger.warning("A <b>case</b> of rank %d is odd.", 1)

    faults._on_event(SupervisedTrainerMGPU, Events.ITERATION_STARTED, lambda state: state.rank == 1, warn)
    faults.kill_at_step(3, rank=1)


def warn_at_the_end():
    faults._on_event(SupervisedTrainerMGPU, Events.COMPLETED, bool, partial(logger.warning, "After all validations."))


def test_a_resumed_runs_report_has_all_warnings_and_a_plan_in_words(phantoms, tmp_path):
    train = partial(bundles.run, "segmentation", "train", phantoms, tmp_path / "run", **SHORT)
    assert any(train(size=2, setup=warn_on_rank_1_and_die, mirror_axes=[0]).codes)
    examples = tmp_path / "run" / "eval" / "examples.json"
    assert len(json.loads(examples.read_text())["worst"][0]["images"]) == 9
    Image.new("L", (5, 3)).save(tmp_path / "old.png")
    old = {"name": "as released", "note": "", "pictures": {"old": as_text((tmp_path / "old.png").read_bytes())}}
    examples.write_text(json.dumps({"worst": [old], "best": [], "plots": {}}))
    never_better = {"validate#evaluator#metric_cmp_fn": "$lambda now, best: False"}
    train(setup=warn_at_the_end, **never_better).ok()
    report = bundles.Report(tmp_path / "run")
    following = dict(zip(report.texts, report.texts[1:], strict=False))
    assert following["A <b>case</b> of rank 1 is odd."].startswith("In an earlier training")
    assert following["A <b>case</b> of rank 1 is odd."].endswith("rank 1")
    assert following["After all validations."].startswith("In this training")
    assert report.texts.count("A <b>case</b> of rank 1 is odd.") == 1 and report.images["old"].size == (5, 3)
    assert "Segmentation on données 1" in report.texts and following["Spacing"] == "8 x 8 x 8 mm"
    assert following["Mirroring"] == "left to right" and following["Labels"].startswith("liver (1), spleen (2)")
    assert not set("".join(report.texts[report.texts.index("Plan") : report.texts.index("Settings")])) & set("[]{}")


def test_warnings_wait_for_the_start_outlast_a_torn_line_and_still_reach_a_bare_script(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("monai_ext"), "handlers", [])
    monkeypatch.setattr(warning_log, "_MOST_MESSAGES", 2)
    (tmp_path / "warnings_0.jsonl").write_text('{"time": 1, "message": "cut sh')
    warning_log.start_recording("train")
    logger.warning("first\nof two lines")
    assert not warning_log.read_warnings(tmp_path)
    warning_log.save_recording(tmp_path, 0)
    for text in ("second", "second", "third", "fourth"):
        logger.warning(text)
    warning_log.stop_recording()
    first, second, rest = (warning.message for warning in warning_log.read_warnings(tmp_path))
    assert (first, second) == ("first\nof two lines", "second") and "only in the job's log" in rest
    assert capsys.readouterr().err == "first\nof two lines\nsecond\nsecond\nthird\nfourth\n"
