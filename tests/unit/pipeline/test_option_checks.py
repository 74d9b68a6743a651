"""No option is silently ignored."""

from pathlib import Path

import pytest
import torch
from torch import nn

import compressor
from compressor.core.job import Job
from compressor.pipeline.job_loading import load_job
from tests.support.project import run_expecting_input_error

pytestmark = pytest.mark.usefixtures("project")
COMPRESS = "compress net.py:mlp --data small.npz --macs 0.5 --epochs 1"


@pytest.mark.parametrize(
    ("command", "option"),
    [
        (COMPRESS, "--mean 0.5"),
        (COMPRESS, "--image-size 32"),
        (COMPRESS, "--baseline"),
        (f"{COMPRESS} --method decore", "--beta 0.5"),
        (f"{COMPRESS} --distill logits", "--pair 0"),
        (f"{COMPRESS} --distill none", "--teacher net.py:wide"),
        ("train net.py:mlp --data small.npz --method decore", "--sampling local"),
        ("export .", "--weights weights.pt"),
        ("export .", "--data small.npz"),
        ("export .", "--dynamic-size"),
        ("export net.py:mlp --input-shape 1,8", "--int8"),
        ("export net.py:mlp --input-shape 1,8", "--dynamic-size"),
        ("export net.py:mlp --input-shape 1,8", "--label-column y"),
        ("inspect net.py:mlp --data small.npz", "--std 2"),
        ("inspect net.py:mlp --data small.npz", "--length 5"),
        ("bench model.onnx", "--task regression"),
    ],
)
def test_option_without_effect_is_refused(command, option):
    assert option.split()[0] in run_expecting_input_error(f"{command} {option}")
    assert not Path("run").exists()


@pytest.mark.parametrize("options", [{"std": 2}, {"data": "small.npz"}, {"out": None}])
def test_python_api_refuses_option_without_effect(options):
    with pytest.raises(compressor.InputError, match=next(iter(options))):
        compressor.compress(nn.Linear(8, 3), torch.randn(9, 8), **options)


def test_recorded_config_repeats_but_handwritten_config_is_refused():
    options = {"model": "net.py:mlp", "data": "small.npz", "method": "decore", "beta": 0.5}
    Path("recorded.toml").write_text(Job.from_options(options).to_toml())
    notices = []
    assert load_job("recorded.toml", {}, notices.append).settings.gates.beta == 0.5
    assert notices == ["The recorded option --beta has no effect with --method decore."]
    with pytest.raises(compressor.InputError, match="--beta"):
        load_job("recorded.toml", {"beta": 0.4}, notices.append)

    Path("handwritten.toml").write_text("".join(f"{k} = {v!r}\n" for k, v in options.items()))
    with pytest.raises(compressor.InputError, match="--beta"):
        load_job("handwritten.toml", {}, notices.append)
