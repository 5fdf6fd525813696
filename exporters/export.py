"""Exports one variant of a suite network: build, convert, check, describe, and put in place."""

import hashlib
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from exporters import suite, torch_format
from exporters.agreement import TOLERANCES, Arrays, Runner, check_agreement
from exporters.config import model_config, write_config
from exporters.description import describe_network, flops_per_sample
from exporters.errors import ExportError
from exporters.names import PRECISIONS, PRECISIONS_OF, RUNTIMES, WEIGHTS, check_choice, variant_name
from exporters.network import Network
from exporters.repository import VERSION, check_replaceable, export_record, is_up_to_date, staged
from exporters.weights import CheckpointUnavailable, fetch_checkpoint, pretrained, seeded

# Raise this when a change outside exporters/suite/ alters what an export contains.
REVISION = 1


@dataclass(frozen=True)
class Variant:
    """A request that has been checked and can be exported."""

    network: str
    skeleton: Network
    runtime: str
    precision: str
    max_batch_size: int
    weights: str
    seed: int

    @property
    def name(self) -> str:
        return variant_name(self.network, self.runtime, self.precision)

    @property
    def checkpoint(self) -> str | None:
        return None if self.weights == "seeded" else getattr(self.skeleton.config, "checkpoint", None)

    def recipe(self, checkpoint: str | None) -> dict[str, Any]:
        """Everything that decides the export's contents."""
        classes = {base for module in self.skeleton.modules() for base in type(module).__mro__}
        modules = sorted({cls.__module__ for cls in classes if cls.__module__.startswith("exporters.suite.")})
        code = b"".join(Path(sys.modules[module].__file__ or "").read_bytes() for module in modules)
        return {
            "revision": REVISION,
            "code": hashlib.sha256(code).hexdigest(),
            "name": self.name,
            "config": asdict(self.skeleton.config),
            "max_batch_size": self.max_batch_size,
            "checkpoint": checkpoint,
            "seed": self.seed,
        }


def export_model(name: str, *, repo: Path, **options: Any) -> str:
    """Export a suite network unless it is up to date, and return its served name. See `plan_variant`."""
    return export_variant(plan_variant(name, **options), Path(repo))


def plan_variant(
    name: str,
    *,
    runtime: str = "onnx",
    precision: str = "fp32",
    max_batch_size: int | None = None,
    weights: str = "auto",
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> Variant:
    """Check a request before any work. `settings` replace fields of the network's config."""
    check_choice("runtime", runtime, RUNTIMES)
    check_choice("precision", precision, PRECISIONS)
    check_choice("kind of weights", weights, WEIGHTS)
    skeleton = suite.skeleton(name, settings)
    possible = [p for p in PRECISIONS_OF[runtime] if p in skeleton.precisions]
    if precision not in possible:
        raise ExportError(f"{name} has no {precision} variant on {runtime}. It has {', '.join(possible)}.")
    if max_batch_size is None:
        max_batch_size = skeleton.workload.batch_sizes[-1]
    if not 0 < max_batch_size < 2**31:
        raise ExportError(f"--max-batch-size is {max_batch_size}, but must be from 1 to {2**31 - 1}.")
    if not 0 <= seed < 2**32:
        raise ExportError(f"--seed is {seed}, but must be from 0 to {2**32 - 1}.")
    variant = Variant(name, skeleton, runtime, precision, max_batch_size, weights, seed)
    if weights == "pretrained" and variant.checkpoint is None:
        raise ExportError(f"{name} has no pretrained weights. Pass --weights auto to seed them.")
    return variant


def export_variant(variant: Variant, repo: Path) -> str:
    name, checkpoint, started = variant.name, variant.checkpoint, time.monotonic()
    check_replaceable(repo, name)
    checkpoint_file = None
    if checkpoint and not is_up_to_date(repo / name, variant.recipe(checkpoint)):
        checkpoint_file = _fetch(variant, checkpoint)
        checkpoint = checkpoint if checkpoint_file else None
    recipe = variant.recipe(checkpoint)
    if is_up_to_date(repo / name, recipe):
        progress(name, "up to date")
        return name

    with staged(repo, name) as model_dir:
        progress(
            name, f"converting, with {f'the weights of {checkpoint}' if checkpoint else 'seeded weights'}"
        )
        if checkpoint_file:
            source = pretrained(variant.skeleton, checkpoint_file, variant.seed)
        else:
            source = seeded(variant.skeleton, variant.seed)
        run, facts = WRITERS[variant.runtime](variant, source, model_dir / VERSION)
        progress(name, "comparing with the FP32 source")
        agreement = check_against_source(name, run, source, TOLERANCES[variant.precision], variant.seed)
        description = {
            **describe_network(variant.network, source, variant.max_batch_size),
            **facts,
            "precision": variant.precision,
            "weights": "pretrained" if checkpoint else "seeded",
            "checkpoint": checkpoint,
            "seed": variant.seed,
            "flops_per_sample": flops_per_sample(source),
            "agreement": agreement,
            "export": export_record(model_dir, recipe),
        }
        config = model_config(
            name,
            runtime=variant.runtime,
            inputs=source.inputs,
            outputs=source.outputs,
            max_batch_size=variant.max_batch_size,
            description=description,
        )
        if variant.runtime == "tensorrt":
            from exporters.tensorrt.suite import prepare_suite_build

            prepare_suite_build(config, model_dir, recipe, source, variant.seed)
        write_config(model_dir, config)
    progress(name, f"exported in {time.monotonic() - started:.0f} s, relative error {agreement['error']:g}")
    return name


def check_against_source(
    name: str, run: Runner, source: Network, tolerance: float, seed: int
) -> dict[str, float]:
    """Compare a variant with `source`, which moves to the GPU if there is one."""
    source.to(torch_format.check_device())

    def disagreement(inputs: Arrays, outputs: Arrays) -> float:
        with torch_format.exact_inference():
            return source.disagreement(
                *(torch_format.as_tensors(arrays, source) for arrays in (inputs, outputs))
            )

    rng = np.random.default_rng(seed)
    batches = [source.example_inputs(size, rng) for size in source.check_batch_sizes]
    return check_agreement(name, run, disagreement, batches, outputs=source.outputs, tolerance=tolerance)


def progress(name: str, message: str) -> None:
    print(f"{name}: {message}", file=sys.stderr, flush=True)


def _fetch(variant: Variant, checkpoint: str) -> Path | None:
    try:
        return fetch_checkpoint(checkpoint)
    except CheckpointUnavailable as error:
        if variant.weights == "pretrained":
            raise ExportError(f"{variant.name}: {error}. Pass --weights seeded to go without.") from error
        progress(variant.name, f"warning: {error}. The weights are seeded, so the outputs mean nothing.")
        return None


def _write_torch(variant: Variant, source: Network, version_dir: Path) -> tuple[Runner, dict[str, Any]]:
    torch_format.write(version_dir, variant.network, source, variant.precision)
    size = (version_dir / torch_format.WEIGHTS_FILE).stat().st_size
    return torch_format.runner(version_dir), {"weight_bytes": size}


def _write_onnx(variant: Variant, source: Network, version_dir: Path) -> tuple[Runner, dict[str, Any]]:
    # Imported here, so that the torch runtime works on a host without the ONNX packages.
    from exporters import onnx_format, onnx_trace

    model = onnx_trace.to_onnx(source.in_precision(variant.precision))
    onnx_format.save(model, version_dir)
    facts = {"weight_bytes": onnx_format.weight_bytes(model)}
    del model
    return onnx_format.runner(version_dir), facts


# Each writes a variant's files, and returns a way to run them and what it adds to the description.
WRITERS = {"onnx": _write_onnx, "tensorrt": _write_onnx, "torch": _write_torch}
