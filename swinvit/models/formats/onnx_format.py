"""A model as an ONNX graph, for any batch size at the weights' own input size."""

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from swinvit.errors import UserError
from swinvit.files import write_json
from swinvit.models.adapt import head_classes
from swinvit.models.encoder import Encoder
from swinvit.outputs import Format

GRAPH, FACTS = "model.onnx", "onnx.json"
ONNX = Format("ONNX export", (FACTS, GRAPH, f"{GRAPH}.data"))
MAX_BYTES_IN_GRAPH = 1_500_000_000  # a protobuf holds 2 GB, so larger weights go beside it


class _Features(nn.Module):
    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.features(images)


def write(model: Encoder, folder: Path, gives_features: bool) -> None:
    if find_spec("onnxscript") is None:
        raise UserError('Writing ONNX needs more packages. Run: pip install "swinvit[onnx]"')
    card = model.card
    size, output = card.preprocessing.size, "features" if gives_features else "logits"
    with sdpa_kernel(SDPBackend.MATH):  # the exporter mistakes the strides of the fused kernel's result
        program = torch.onnx.export(
            _Features(model).eval() if gives_features else model,
            (torch.zeros(2, 3, size, size),),  # a batch of one would be taken for a constant
            input_names=["images"],
            output_names=[output],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program
    if (shape := program.model.graph.inputs[0].shape) and shape.is_static():
        raise UserError("This model's code fixes the batch size. In it, write x.shape[0] in place of len(x).")
    program.save(folder / GRAPH, external_data=sum(each.nbytes for each in model.parameters()) > MAX_BYTES_IN_GRAPH)
    facts = {"preprocessing": card.preprocessing.to_json(), "classes": None if gives_features else head_classes(card)}
    write_json(folder / FACTS, {"version": 1, "output": output, **facts, "origin": card.origin.to_json()})
