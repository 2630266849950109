"""A chat model's `generate` under `torch.compile`, from empty caches: how long three prompts wait for their replies."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.report import Result
from tensorkiln.runtime.system import usable_cores
from tensorkiln.settings import CACHE_FOLDER_VARIABLE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is gravity?", "Name three rivers of Europe and say where they end.", "Hi")
TOKENS = 16
EAGER, RIVAL = "eager", "inductor"
LEGEND = (
    f"The time of each reply of {TOKENS} greedy tokens, in fp32, with the number of graphs compiled for it.\n"
    "The first includes importing the back end. Tensorkiln's tokens must be those of eager PyTorch."
)


def converse(engine: str, model_name: str, layers: int | None, threads: int, cache: str) -> dict:
    os.environ.update({"TORCHINDUCTOR_CACHE_DIR": cache, CACHE_FOLDER_VARIABLE: cache})
    import torch
    import transformers
    from torch._dynamo.utils import counters

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    depth = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, **depth).eval()
    figures = {"seconds": [], "graphs": [], "tokens": []}
    start = time.perf_counter()
    if engine != EAGER:
        model.forward = torch.compile(model.forward, backend=engine)
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        figures["seconds"].append(time.perf_counter() - start)
        figures["graphs"].append(counters["stats"]["unique_graphs"] - sum(figures["graphs"]))
        figures["tokens"].append(tokens[0, -TOKENS:].tolist())
        start = time.perf_counter()
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_reply", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, help="(default: %(default)s)")
    add("--layers", type=int, metavar="N", help="take only its first layers")
    add("--threads", type=int, default=usable_cores(), metavar="N", help="for all (default: %(default)s)")
    report.add_record_option(parser)
    arguments = parser.parse_args()
    name = arguments.model.rpartition("/")[2] + (f", {arguments.layers} layers" if arguments.layers else "")
    result, tokens = Result(name, name), {}
    for engine in EAGER, OURS, RIVAL:
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as process:
            settings = arguments.model, arguments.layers, arguments.threads, cache
            result.figures[engine] = process.submit(converse, engine, *settings).result()
        tokens[engine] = result.figures[engine].pop("tokens")
        print(engine, result.figures[engine], file=sys.stderr)
    if tokens[OURS] != tokens[EAGER]:
        result.fail(OURS, f"its tokens are {tokens[OURS]}, and eager's {tokens[EAGER]}.")
    setting = {"machine": arguments.record, "threads": arguments.threads}
    return report.finish("first_reply", LEGEND, [result], peers=["torch", "transformers"], **setting)


if __name__ == "__main__":
    sys.exit(main())
