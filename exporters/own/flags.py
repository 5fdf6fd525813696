"""The flags of `fleetmark export` that describe an own model. Importing this needs no extra."""

import argparse
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from exporters.errors import ExportError

if TYPE_CHECKING:
    from exporters.own.export import OwnModel

Number = TypeVar("Number", int, float)
# The largest request that Triton's protocols carry.
MAX_ELEMENTS = 2**31 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "your own model: an .onnx file, or a Hugging Face id or folder"
    ).add_argument
    add("--name", help="to serve it under (default: the file's or the id's)")
    add(
        "--shape", action="append", default=[], metavar="NAME:D1,D2", help="of an input, after the batch axis"
    )
    add("--input-range", action="append", default=[], metavar="NAME:LOW,HIGH", help="an input's valid values")


def plan_own_models(
    args: argparse.Namespace, locations: Sequence[str], runtimes: Sequence[str], precisions: Sequence[str]
) -> list["OwnModel"]:
    if len(locations) != 1 and (args.name is not None or args.shape or args.input_range):
        raise ExportError(
            f"--name, --shape and --input-range describe one own model, but {len(locations)} are named."
        )
    if not locations:
        return []
    if args.weights == "seeded":
        raise ExportError(f"--weights seeded applies to the suite. {locations[0]} brings its own weights.")
    for flag, value, least, most in (
        ("--max-batch-size", args.max_batch_size, 1, 2**31 - 1),
        ("--sequence-length", args.sequence_length, 1, 2**31 - 1),
        ("--seed", args.seed, 0, 2**32 - 1),
    ):
        if value is not None and not least <= value <= most:
            raise ExportError(f"{flag} is {value}, but must be from {least} to {most}.")
    shapes = dict(_shape(text) for text in args.shape)
    ranges = dict(_range(text) for text in args.input_range)

    from exporters.own.export import plan_own_model
    from exporters.own.source import Options
    from exporters.repository import check_replaceable

    options = Options(shapes, ranges, args.sequence_length, args.max_batch_size, args.seed)
    models = [
        plan_own_model(location, runtimes=runtimes, precisions=precisions, name=args.name, options=options)
        for location in locations
    ]
    for name, count in Counter(name for model in models for name in model.variants).items():
        if count > 1:
            raise ExportError(
                f"two models would be served as {name}. Export them one at a time, with --name."
            )
        check_replaceable(args.repo, name)
    return models


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = _named_numbers(text, int, "[,x]")
    if not sizes or min(sizes) < 1 or math.prod(sizes) > MAX_ELEMENTS:
        raise ExportError(
            f"--shape is {text!r}, but must be a name and sizes above 0, such as image:3,224,224, "
            f"with at most {MAX_ELEMENTS:,} elements."
        )
    return name, sizes


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, ends = _named_numbers(text, float, ",")
    if len(ends) != 2 or not all(map(math.isfinite, ends)):
        raise ExportError(
            f"--input-range is {text!r}, but must be a name and two numbers, such as ids:0,30521."
        )
    return name, (ends[0], ends[1])


def _named_numbers(
    text: str, number: Callable[[str], Number], separator: str
) -> tuple[str, tuple[Number, ...]]:
    name, _, numbers = text.rpartition(":")  # A name may hold colons too.
    try:
        return name, tuple(map(number, re.split(separator, numbers))) if name else ()
    except ValueError:
        return name, ()
