"""Language models beside llama.cpp built for this CPU, on the same GGUF file: `speed`, `start` or `quality`.

speed: tokens a second for a prompt, and for the 16 tokens after it. Tensorkiln is timed through `generate`, and
llama.cpp through its C interface, with flash attention on or off, whichever is faster for that figure. The bandwidth is
that of reading the weights and the KV cache once for each token, as a share of what these threads can read.

start: from before a process begins to the first token, and its peak resident memory. The peer is llama-cpp-python.

quality: the mean KL divergence from the unquantised model in transformers, over 2,048 tokens of English.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import LLAMA_CPP, OURS
from benchmarks.llama_peer import LlamaCpp
from benchmarks.workloads.language import smollm2_folder, smollm2_gguf
from benchmarks.workloads.seeded_gguf import SHAPES, write_seeded_gguf
from benchmarks.workloads.sources import cached
from tensorkiln import targets
from tensorkiln.diagnostics.benchmark import let_threads_sleep, relative_error
from tensorkiln.diagnostics.machine.microbenchmarks import measure_roofline
from tensorkiln.diagnostics.machine.roofline import Roofline
from tensorkiln.settings import CACHE_FOLDER_VARIABLE

CONTEXTS, STEPS, BURSTS, TOGETHER, PASSAGE = (512, 2048), 16, 5, 8, 512
#: Both engines round their activations to int8, each in its own way.
TOLERANCE = 0.1
MIXES = "Q4_0", "Q4_K_M", "Q8_0"
MODELS = {f"360M-{mix}": (f"SmolLM2-360M, {mix}", partial(smollm2_gguf, "360M", mix)) for mix in MIXES}
MODELS["1B-Q4_K_M"] = (
    "A seeded Llama of 1.2 billion parameters, Q4_K_M",
    partial(cached, "seeded-1B-Q4_K_M.gguf", lambda file: write_seeded_gguf(file, SHAPES["1B"], "Q4_K_M")),
)

FIRST_TOKEN = {
    OURS: "import tensorkiln as kiln\nlm = kiln.language_model(file, threads=threads)\nnext(lm.generate(prompt)).text",
    LLAMA_CPP: "from llama_cpp import Llama\n"
    "lm = Llama(file, n_threads=threads, n_threads_batch=threads, verbose=False)\nlm(prompt, max_tokens=1)",
}


def bytes_of_a_step(file: Path) -> tuple[int, int]:
    """Those of the weights, and those of the KV cache for each token in it."""
    from gguf import GGUFReader

    tensors = {each.name: each for each in GGUFReader(file).tensors}
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    keys = sum(int(each.shape[1]) for name, each in tensors.items() if name.endswith("attn_k.weight"))
    return sum(each.n_bytes for each in tensors.values()), 2 * keys * np.float16().itemsize


def rates(tokens: Iterator[object], context: int) -> dict[str, float]:
    let_threads_sleep()
    times = [time.perf_counter(), *(time.perf_counter() for _ in tokens)]
    return {"prompt": context / (times[1] - times[0]), "decoding": 1 / statistics.median(np.diff(times[1:]))}


def greedy(peer: LlamaCpp, earlier: list[int], prompt: list[int]) -> Iterator[int]:
    """As `generate` does, it takes a prompt that comes again from the KV cache."""
    cached, earlier[:] = len(prompt) - 1 if prompt == earlier else 0, prompt
    yield (token := int(peer.forward([prompt[cached:]], [0], [cached]).argmax()))
    for position in range(len(prompt), len(prompt) + STEPS):
        yield (token := int(peer.forward([[token]], [0], [position]).argmax()))


def rate_together(lm: kiln.LanguageModel, prompt: list[int]) -> float:
    """The sequences differ only in their last token, which saves time. Each still has a KV cache of its own."""
    steps = STEPS + TOGETHER
    options = {"max_tokens": 2 * steps, "temperature": 0, "ignore_eos": True}
    replies = [lm.generate([*prompt[:-1], last], **options) for last in range(TOGETHER)]
    # By the first of these times, every sequence is past its prompt.
    times = [time.perf_counter() for _ in islice(zip(*replies, strict=True), TOGETHER, steps)]
    for reply in replies:
        reply.close()
    return TOGETHER * (len(times) - 1) / (times[-1] - times[0])


def read_bandwidth(threads: int) -> float:
    return Roofline(*measure_roofline(targets.host(), threads)).memory_bandwidth


def speed(name: str, arguments: argparse.Namespace) -> Iterator[report.Result]:
    (title, fetch), threads, generator = MODELS[name], arguments.threads, np.random.default_rng(0)
    lm = kiln.language_model(file := fetch(), threads=threads)
    peers = [LlamaCpp(file, threads, max(CONTEXTS) + 2 * STEPS, flash_attention=each) for each in (True, False)]
    sample = generator.integers(lm.vocabulary_size, size=2 * STEPS).tolist()
    expected, _ = (peer.forward([sample], [0], [0], all_logits=True)[0] for peer in peers)
    error, (weights, per_token) = relative_error(lm.logits(sample), expected), bytes_of_a_step(file)
    engines = [partial(lm.generate, max_tokens=1 + STEPS, temperature=0, ignore_eos=True)]
    engines += [partial(greedy, peer, []) for peer in peers]
    for context in arguments.contexts:
        runs, together = {each: defaultdict(list) for each in engines}, []
        for _ in range(arguments.rounds):
            prompt = generator.integers(lm.vocabulary_size, size=context).tolist()
            for engine in engines:
                runs[engine]["prompt"].append(rates(engine(prompt), context)["prompt"])
        rate_together(lm, prompt)
        before = read_bandwidth(threads)
        # A virtual machine's bandwidth changes with what its neighbours do, so these take turns.
        for _ in range(BURSTS):
            for engine in engines:
                runs[engine]["decoding"].append(rates(engine(prompt), context)["decoding"])
            together.append(rate_together(lm, prompt))
        ours, *theirs = ({phase: statistics.median(x) for phase, x in each.items()} for each in runs.values())
        peer = {phase: max(each[phase] for each in theirs) for phase in ours}
        share = (weights + per_token * context) * ours["decoding"] / max(before, read_bandwidth(threads))
        ours |= {"share_of_bandwidth": share, "together": statistics.median(together), "error": error}
        result = report.Result(f"{name}-{context}", f"{title}, {context:,} tokens", {OURS: ours, LLAMA_CPP: peer})
        if not error <= TOLERANCE:
            result.fail(OURS, f"its logits are {error:.2f} from llama.cpp's.")
        yield result


def first_token(engine: str, file: Path, threads: int, folder: str) -> tuple[float, int]:
    """The seconds and the peak bytes. Linux only."""
    setting = f"file, threads, prompt = {str(file)!r}, {threads}, 'Once upon a time'"
    ending = "import time\nprint(time.time(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command, began = [sys.executable, "-c", "\n".join([setting, FIRST_TOKEN[engine], ending])], time.time()
    ended, kibibytes = subprocess.check_output(command, env=os.environ | {CACHE_FOLDER_VARIABLE: folder}).split()
    return float(ended) - began, int(kibibytes) << 10


def start(name: str, arguments: argparse.Namespace) -> Iterator[report.Result]:
    (title, fetch), runs = MODELS[name], defaultdict(list)
    # An installed package has its bytecode compiled, and a checkout may not.
    compileall.compile_dir(Path(kiln.__file__).parent, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        cold, _ = first_token(OURS, file := fetch(), arguments.threads, folder)
        for _ in range(2 * arguments.rounds + 1):
            for engine in FIRST_TOKEN:
                runs[engine].append(first_token(engine, file, arguments.threads, folder))
    figures = {
        x: dict(zip(("median_seconds", "peak_bytes"), np.median(runs[x], 0).tolist(), strict=True)) for x in runs
    }
    figures[OURS]["cold_seconds"] = cold
    yield report.Result(name, title, figures)


def quality(arguments: argparse.Namespace) -> Iterator[report.Result]:
    import torch
    import transformers

    folder, threads = smollm2_folder("360M"), arguments.threads
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Python's own manual is English that every machine has.
    texts = (" ".join(topics[topic].split()) for topic in ("objects", "execmodel", "exceptions", "debugger"))
    passages = [tokenizer.encode(text)[:PASSAGE] for text in texts]
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = [model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in passages]

    def divergence(logits_of) -> float:
        actual = (torch.from_numpy(logits_of(ids)).log_softmax(-1) for ids in passages)
        return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in zip(expected, actual, strict=True)]).mean())

    def of_peer(mix: str) -> dict[str, float]:
        peer = LlamaCpp(file := smollm2_gguf("360M", mix), threads, PASSAGE)
        kl = divergence(lambda ids: peer.forward([ids], [0], [0], all_logits=True)[0])
        return {"divergence": kl, "bytes": file.stat().st_size}

    def of_ours(source: Path, precision: str | None = None) -> dict[str, float]:
        lm = kiln.language_model(source, precision=precision, threads=threads)
        with tempfile.TemporaryDirectory() as scratch:
            lm.save(file := Path(scratch, "model.kiln"))
            return {"divergence": divergence(lm.logits), "bytes": file.stat().st_size}

    theirs = {mix: of_peer(mix) for mix in MIXES}
    for mix in MIXES:
        title, fetch = MODELS[name := f"360M-{mix}"]
        yield report.Result(name, title, {OURS: of_ours(fetch()), LLAMA_CPP: theirs[mix]})
    for precision, mix in ("int4", "Q4_0"), ("int8", "Q8_0"):
        figures = {OURS: of_ours(folder, precision), LLAMA_CPP: theirs[mix]}
        yield report.Result(f"360M-{precision}", f'SmolLM2-360M, `precision="{precision}"`, beside {mix}', figures)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    parser.add_argument("figures", choices=["speed", "start", "quality"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contexts", nargs="+", type=int, choices=CONTEXTS, default=CONTEXTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    report.add_record_option(parser)
    arguments = parser.parse_args()
    if arguments.figures == "quality":
        results = list(quality(arguments))
    else:
        measure = speed if arguments.figures == "speed" else start
        results = [result for name in arguments.models for result in measure(name, arguments)]
    return report.finish(
        f"language_{arguments.figures}",
        __doc__.strip(),
        results,
        peers=[LLAMA_CPP],
        machine=arguments.record,
        threads=arguments.threads,
    )


if __name__ == "__main__":
    sys.exit(main())
