"""The program that a fresh process runs: open a model, call it, and say what that took. See `processes`.

Whatever is imported here is charged to every engine, so little is.
"""

import importlib.util
import pickle
import sys
import time
from pathlib import Path

WATCHED_MODULES = {"onnx": "onnx", "ml_dtypes": "ml_dtypes", "tensorkiln.graph": "the compiler"}


def open_model(request: dict):
    if request["engine"] != "tensorkiln":
        # Loaded as a lone file, so that a peer does not pay for importing Tensorkiln.
        specification = importlib.util.spec_from_file_location("peers", request["peers_file"])
        peers = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(peers)
        return peers.PEERS[request["engine"]](request["model"], request["threads"])

    import tensorkiln as kiln

    if request["model"].suffix == ".kiln":
        return kiln.load(request["model"], threads=request["threads"]).run
    return kiln.compile(request["model"], threads=request["threads"], target=request["target"]).run


def main(request_file: Path, reply_file: Path) -> None:
    with request_file.open("rb") as stream:
        request = pickle.load(stream)
    run = open_model(request)
    for index in request["order"]:
        outputs = run(request["inputs"][index])
    finished = time.time()
    imported = [title for module, title in WATCHED_MODULES.items() if module in sys.modules]

    import psutil

    memory = psutil.Process().memory_info()
    reply = (finished, memory.rss, getattr(memory, "shared", 0), imported, dict(outputs))
    reply_file.write_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
