"""A stored run reads its data again by the rules with which it started."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from compressor import InputError
from compressor.core.metadata import ModelMetadata
from compressor.core.progress import ignore_progress
from compressor.pipeline.job_loading import load_job
from compressor.pipeline.preparation import prepare_run
from compressor.pipeline.resumption import reopen_task_data


def test_version_1_run_keeps_its_slice_and_unused_array(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 8)).repeat(5, axis=0)
    np.savez(tmp_path / "train.npz", x=x, weight=np.ones(200))
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    options = {"data": tmp_path / "train.npz", "macs": 0.5, "out": tmp_path}
    job = load_job(None, {"model": model} | options, ignore_progress)
    with pytest.raises(InputError, match="'weight' would be unused"):
        prepare_run(job, None, ignore_progress)

    record = SimpleNamespace(data_version=1, metadata=ModelMetadata())
    state = prepare_run(job, None, ignore_progress, resumed=record).state
    expected = torch.randperm(200, generator=torch.Generator().manual_seed(0))[:20]
    assert torch.equal(reopen_task_data(state, tmp_path).splits.val.rows, expected)
