"""Exports of ensembles, and exports by a torch that lacks TorchScript."""

import nibabel
import numpy as np
import pytest
import torch

from monai_ext.errors import ExportError
from monai_ext.inference import Predictor, export, graphs
from monai_ext.tasks import embedding, restoration
from tests.support.models import STORED, run_stock, saved, segmenter, write_scan

CT = {"kind": "ct", "low": 100.0, "high": 300.0, "mean": 190.0, "std": 40.0, "levels": [100.0, 180.0, 300.0]}
REGIONS = {"regions": {"a": [1, 2], "b": [2]}, "painted": [1, 2]}
PICTURES = {"flat_axis": 2, "patch_size": [12, 8, 1], "takes_pictures": True}
ENSEMBLES = {
    "other plans": [
        {"crop": True, "normalization": [CT], "spacing": [1.5, 1, 5], "largest_component": ["left", "right"]},
        {"spacing": [1.2, 1.1, 2.2], "swapped_labels": [["left", "right"]], "largest_component": ["left"]},
        {"crop": True, "flat_axis": 1, "patch_size": [8, 1, 8], "largest_component": ["left"]},
    ],
    "regions": [REGIONS, {**REGIONS, "crop": True, "spacing": [2, 1, 2]}],
}


@pytest.mark.parametrize("name", ENSEMBLES)
def test_an_ensemble_gives_what_its_runs_give_together(name, tmp_path):
    runs = [segmenter(tmp_path / str(seed), seed, **fields) for seed, fields in enumerate(ENSEMBLES[name])]
    folder = export(runs, tmp_path / "export", device="cpu")
    path = write_scan(tmp_path / "a.nii", (9, 13, 7), (1.1, 0.9, 3.7), padding=5)
    ours = Predictor(runs, "cpu")(path)[0]
    assert not np.array_equal(ours, Predictor(runs[0], "cpu")(path)[0]) and len(np.unique(ours)) > 1
    assert np.array_equal(nibabel.load(run_stock(folder, path) / "a_pred.nii.gz").dataobj, ours)
    assert np.array_equal(Predictor(folder, "cpu")(path)[0], ours)


def test_members_for_images_and_for_volumes_are_refused(tmp_path):
    runs = [segmenter(tmp_path / "a", **PICTURES), segmenter(tmp_path / "b")]
    with pytest.raises(ExportError, match="2D images and for volumes"):
        export(runs, tmp_path / "export", device="cpu")


def test_the_graph_of_a_restoration_ensemble_is_its_members_mean(tmp_path):
    plan = restoration.Plan(1, [2, 2], None, 0, {}, False, [12, 12], "ResidualUpscaler", {"features": 4, "blocks": 1})
    runs = [saved(plan, tmp_path / str(seed), seed) for seed in range(2)]
    graph = torch.jit.load(export(runs, tmp_path / "export", device="cpu") / "models" / "model.ts")
    image = 1000 * torch.rand(1, 9, 11, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(graph(image[None])[0], sum(Predictor(run, "cpu")(image) for run in runs) / 2, atol=0.1)


def test_the_graph_of_an_embedding_ensemble_joins_its_members(tmp_path):
    plan = embedding.Plan.load(STORED / "embedding" / "trained" / "models")
    folder = export(
        [STORED / "embedding" / "trained", saved(plan, tmp_path / "run")], tmp_path / "export", device="cpu"
    )
    vector = torch.jit.load(folder / "models" / "model.ts")(torch.full((1, 1, 9, 9), 0.5))
    assert vector.view(2, plan.embedding_size).square().sum(1).tolist() == pytest.approx([0.5, 0.5])


def test_without_torchscript_an_export_runs_on_onnx(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")

    def removed(*arguments, **options):
        raise AttributeError("TorchScript has been removed")

    for name in ("script", "trace", "load", "save", "_get_trace_graph"):
        monkeypatch.setattr(torch.jit, name, removed)
    run = segmenter(tmp_path / "run")
    with pytest.raises(ExportError, match=r"(?s)TorchScript.*is missing.*Add --onnx"):
        export(run, tmp_path / "export", device="cpu")
    folder = export(run, tmp_path / "export", onnx=True, device="cpu")
    model = folder / "models" / "model.onnx"
    path = write_scan(tmp_path / "a.nii")
    ours = Predictor(folder, "cpu")(path)[0]
    assert np.array_equal(nibabel.load(run_stock(folder, path) / "a_pred.nii.gz").dataobj, ours)
    assert graphs.onnx_function(model.read_bytes())(torch.ones(1, 1, 6, 20, 4)).shape == (1, 3, 6, 20, 4)
    assert not model.with_suffix(".ts").exists() and b".py" not in model.read_bytes()
