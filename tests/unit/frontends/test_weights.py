import argparse
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from compressor import InputError
from compressor.frontends.weights import Checkpoint, read_checkpoint


def build_model(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))


@pytest.mark.parametrize("prefix", ["", "net.", "module.backbone.", "a.b._orig_mod."])
def test_attribute_prefix_and_loss_weights_are_ignored(prefix):
    original, model = build_model(), build_model()
    state = original.state_dict(prefix=prefix) | {"criterion.weight": torch.ones(3)}
    Checkpoint("w.ckpt", state).load_into(model)
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize(("other_prefix", "other_width"), [("teacher.", 8), ("large.", 16)])
def test_student_is_selected(other_prefix, other_width):
    original, model = build_model(), build_model()
    state = build_model(other_width).state_dict(prefix=other_prefix)
    Checkpoint("w.ckpt", state | original.state_dict(prefix="student.")).load_into(model)
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (build_model().state_dict(prefix="ema."), "both 'net.' and 'ema.'"),
        (nn.Linear(3, 2).state_dict(prefix="head."), "it has head.weight"),
        (nn.Linear(3, 2).state_dict(prefix="net.3."), "it has 3.bias"),
        ({"net.2.bias": torch.zeros(5)}, r"2.bias is \[5\], not \[3\]"),
    ],
)
def test_checkpoint_of_another_model_is_refused(extra, message):
    with pytest.raises(InputError, match=message):
        Checkpoint("w.ckpt", build_model().state_dict(prefix="net.") | extra).load_into(
            build_model()
        )


@pytest.mark.parametrize("numpy_module", [b"numpy.core", b"numpy._core"])
def test_training_metadata_is_skipped(numpy_module):
    state = build_model().state_dict()
    options = argparse.Namespace(data=Path("images"))
    extras = {"best": np.float32(0.9), "history": np.arange(3), "options": options}
    torch.save({"state_dict": state, **extras}, "saved.pt")
    with zipfile.ZipFile("saved.pt") as saved, zipfile.ZipFile("w.pt", "w") as rewritten:
        for name in saved.namelist():
            rewritten.writestr(name, saved.read(name).replace(b"numpy._core", numpy_module))
    torch.testing.assert_close(read_checkpoint("w.pt").state, dict(state))


def test_pickled_code_is_refused_without_running():
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (Path("created"),)

    torch.save({"model": FileCreator()}, "w.pt")
    with pytest.raises(InputError, match="holds code"):
        read_checkpoint("w.pt")
    assert not Path("created").exists()
