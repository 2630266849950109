"""Eight chats at once through `kiln serve`, beside llama.cpp's batched decoding of the same prompts on the same cores.

The figure is generated tokens a second, prompts included. Tensorkiln streams each over HTTP to a client that shares its
cores. llama.cpp is called in this process, with no server and no sampler, and with the faster setting of flash
attention. Each chat has a system prompt of its own, so no prefix is reused.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import LLAMA_CPP, OURS
from benchmarks.language import MODELS
from benchmarks.llama_peer import LlamaCpp
from tensorkiln.diagnostics.benchmark import let_threads_sleep

CHATS, QUESTION_WORDS, REPLY_TOKENS, CONTEXT = 8, 60, 128, 512
OPTIONS = {"max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}

Messages = list[dict[str, str]]


def conversations(start: int) -> list[Messages]:
    words = re.findall("[A-Za-z]+", topics["specialnames"])
    passages = (" ".join(words[n * QUESTION_WORDS :][:QUESTION_WORDS]) for n in range(start, start + CHATS))
    return [[{"role": "system", "content": text}, {"role": "user", "content": "Explain that."}] for text in passages]


@contextmanager
def serving(file: Path, threads: int) -> Iterator[int]:
    command = [sys.executable, "-m", "tensorkiln", "serve", str(file), "--port", "0", "--threads", str(threads)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(found[1]) for line in process.stderr if (found := re.match(r"Serving at .*:(\d+)", line)))
        finally:
            process.terminate()


def streamed(port: int, messages: Messages) -> str:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        body = json.dumps({"messages": messages, "stream": True, **OPTIONS})
        connection.request("POST", "/v1/chat/completions", body)
        chunks = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def decode_together(peer: LlamaCpp, prompts: list[list[int]]) -> None:
    tokens = [[peer.forward([prompt], [slot], [0]).argmax()] for slot, prompt in enumerate(prompts)]
    for step in range(REPLY_TOKENS - 1):
        starts = [len(prompt) + step for prompt in prompts]
        tokens = np.argmax(peer.forward(tokens, range(CHATS), starts), axis=2).tolist()


def measure(name: str, threads: int, rounds: int) -> report.Result:
    title, path = MODELS[name]
    model, seconds = kiln.language_model(file := path(), threads=threads), {OURS: [], True: [], False: []}
    peers = {flash: LlamaCpp(file, threads, CONTEXT, CHATS, flash_attention=flash) for flash in (True, False)}
    for peer in peers.values():
        peer.forward([[0]], [0], [0])
    with serving(file, threads) as port, ThreadPoolExecutor(CHATS) as clients:
        for number in range(rounds):
            chats = conversations(number * CHATS)
            prompts = [model.chat(messages).prompt_ids for messages in chats]
            for engine, taken in seconds.items():
                let_threads_sleep()
                start = time.perf_counter()
                if engine == OURS:
                    replies = list(clients.map(partial(streamed, port), chats))
                else:
                    decode_together(peers[engine], prompts)
                taken.append(time.perf_counter() - start)
    ours, *theirs = (CHATS * REPLY_TOKENS / statistics.median(taken) for taken in seconds.values())
    figures = {OURS: {"tokens_per_second": ours}, LLAMA_CPP: {"tokens_per_second": max(theirs)}}
    result = report.Result(name, title, figures)
    if replies[-1] != model.chat(chats[-1], **OPTIONS).text:
        result.fail(OURS, "a chat's reply in the batch is not the one that it gets alone.")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chats", description=__doc__)
    parser.add_argument("models", nargs="*", default=["360M-Q4_0", "360M-Q4_K_M"], help=f"of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    report.add_record_option(parser)
    arguments = parser.parse_args()
    threads = arguments.threads
    results = [measure(name, threads, arguments.rounds) for name in arguments.models]
    legend = __doc__.strip()
    return report.finish("chats", legend, results, peers=[LLAMA_CPP], machine=arguments.record, threads=threads)


if __name__ == "__main__":
    sys.exit(main())
