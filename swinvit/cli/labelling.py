"""predict and embed."""

from pathlib import Path
from typing import Annotated

import typer

from swinvit.cli.common import Data, Ema, ImageField, Json, OwnModel, Procs, ValueRange, Weights, on_ranks, show

commands = typer.Typer()
Size = Annotated[int | None, typer.Option(min=1, help="In place of the weights' input size.")]


@commands.command()
def predict(
    weights: Weights,
    data: Data,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    top: Annotated[int, typer.Option(min=1, help="Write a row for each of this many likeliest classes.")] = 1,
    classes: Annotated[Path | None, typer.Option(help="Names for the head's classes, one on each line.")] = None,
    sigmoid: Annotated[
        bool, typer.Option("--sigmoid", help="Each class's own probability, in place of softmax.")
    ] = False,
    size: Size = None,
    image_field: ImageField = None,
    value_range: ValueRange = None,
    model: OwnModel = None,
    ema: Ema = False,
    procs: Procs = 1,
    as_json: Json = False,
) -> None:
    """Label images with the weights' own head. After a kill, the same command continues."""
    on_ranks(procs)
    from swinvit.labelling.images import Request
    from swinvit.labelling.predicting import predict

    request = Request(weights, data, size, image_field, value_range, model, ema)
    show(predict(request, out, top, classes, sigmoid), as_json)


@commands.command()
def embed(
    weights: Weights,
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for embeddings.npy and keys.txt.")],
    patches: Annotated[bool, typer.Option("--patches", help="Also write each image's patch tokens.")] = False,
    size: Size = None,
    image_field: ImageField = None,
    value_range: ValueRange = None,
    model: OwnModel = None,
    ema: Ema = False,
    procs: Procs = 1,
    as_json: Json = False,
) -> None:
    """Write the features of images. After a kill, the same command continues."""
    on_ranks(procs)
    from swinvit.labelling.embedding import embed
    from swinvit.labelling.images import Request

    show(embed(Request(weights, data, size, image_field, value_range, model, ema), out, patches), as_json)
