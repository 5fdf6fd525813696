"""Finds llama.cpp's capacity under MLPerf's SLOs, for a model of Llama 3.1 8B's shape with seeded weights.

    python -m benchmarks.llm_gpu RESULTS [--tokenizer DIR] [--plan PLAN] [--tiny] [FLAGS OF fleetmark run]

`llama-server` must be on the PATH, in a build for the GPU. The model's file takes 16 GB in the cache folder.
Running it again finishes what is missing.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from exporters import llama_gguf
from fleetmark.embedded import detect_gpus
from fleetmark.embedded.install import cached
from fleetmark.embedded.llama_cpp import installed_server, llama_server
from fleetmark.host import child
from fleetmark.host.program import run_program
from loadgen.errors import FleetmarkError

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
TINY = LLAMA_8B | {"vocab_size": 49_160, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
PLAN = "llm-llama3-8b"
TOKENS_A_SLOT = 1024  # the plan's 800 in and 128 out, and the chat template


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.allow_abbrev = False
    parser.add_argument("results")
    parser.add_argument("--tokenizer", type=Path, help=f"a folder with that of {llama_gguf.SMALL_MODEL}")
    parser.add_argument("--plan", default=PLAN, help="another, with the same lengths or shorter ones")
    parser.add_argument("--slots", type=int, default=64, help="requests that the engine runs at once")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, with one narrow layer")
    args, flags = parser.parse_known_args()
    gpus = [] if args.tiny else detect_gpus()
    if not (program := installed_server()) or not (gpus or args.tiny):
        raise FleetmarkError("this needs llama-server on the PATH, and a GPU or --tiny.")
    name, shape = ("tiny-seeded", TINY) if args.tiny else ("llama-8b-seeded", LLAMA_8B)

    def write(folder: Path) -> None:
        tokenizer = args.tokenizer or llama_gguf.fetch(*llama_gguf.TOKENIZER_FILES)
        llama_gguf.write_seeded(folder / "model.gguf", shape, tokenizer)

    def run(*words: str) -> int:
        return child.run_python(["-m", "fleetmark", "run", *words, "--url", url])

    # Each open stream holds one of the server's HTTP threads, and so does a reading of its metrics.
    engine = (
        f"-np {args.slots} -c {args.slots * TOKENS_A_SLOT} --threads-http {4 * args.slots + 16} --cache-ram 0"
    )
    engine += " -ngl 99 -fa on --split-mode none" if gpus else " -t 1"
    hardware = ["--gpu-name", gpus[0].name, "--gpu-count", "1"] if gpus else []
    with llama_server(program, cached(name, write) / "model.gguf", name, *engine.split()) as url:
        # A build without code for this GPU has each kernel compiled at first use, and batch sizes pick kernels.
        with tempfile.TemporaryDirectory() as scratch:
            for concurrency in (n for n in (2, 8, 24, 64) if n <= args.slots):
                load = f"--concurrency {concurrency} --duration 1 --min-samples {concurrency} --warmup 0"
                load += " --output-tokens 32"
                run(PLAN, "--scenario", "offline", *load.split(), "--out", f"{scratch}/{concurrency}")
        return run(args.plan, *hardware, "--out", args.results, "--resume", *flags)


if __name__ == "__main__":
    sys.exit(run_program(main))
