import onnx_ir
import torch
from torch import nn

import exporters
from exporters.files import get_initializers
from exporters.runtime import Session
from exporters.tied_weights import fold_tied_transposes
from tests.support.functional_module import FunctionalModule


def test_tied_embedding_is_stored_once_and_can_be_folded(tmp_path):
    model = FunctionalModule(
        lambda self, x: self.head(self.embedding(x)),
        embedding=nn.Embedding(100, 16),
        head=nn.Linear(16, 100, bias=False),
    )
    model.head.weight = model.embedding.weight
    tokens = torch.randint(100, (2, 5))
    exporters.export(model, tokens, tmp_path / "m.onnx")
    stored = onnx_ir.load(tmp_path / "m.onnx")
    assert [weight.size for weight in get_initializers(stored).values()] == [1600]

    fold_tied_transposes(stored)
    assert [node.op_type for node in stored.graph] == ["Gather", "MatMul"]
    session = Session(onnx_ir.to_proto(stored).SerializeToString())
    torch.testing.assert_close(session({"x": tokens})["output"], model(tokens))
