"""Serve a model from several replicas, on one machine or many, with Ray Serve.

Usage: python -m examples.ray_serve model.onnx [--replicas 4] [--address auto] [--port 8000]

Each replica is the application that `kiln serve` runs, so clients see no difference. The model is compiled once, here.
If a replica dies, the requests that it held fail, the others take the new ones, and Ray starts it again.
Any --host but loopback needs a key in TENSORKILN_API_KEY.
"""

import argparse
import os
import time
from pathlib import Path

import tensorkiln as kiln
from examples.batch_inference import cluster
from tensorkiln.serve import Limits, application


def deploy(model: kiln.Model, name: str, *, replicas: int, threads: int, api_key: str | None = None) -> None:
    import ray
    from ray import serve

    # The object store sends the model to each machine once, however many replicas start there.
    reference, limits = ray.put(model), Limits()

    @serve.deployment(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": threads},
        # A replica can batch only the requests that it has been given.
        max_ongoing_requests=2 * limits.batch,
        max_queued_requests=limits.requests * replicas,
    )
    @serve.ingress(lambda: application(ray.get(reference), name, api_key=api_key, limits=limits))
    class Replica:
        pass

    serve.run(Replica.bind(), name=name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a model's file")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each replica")
    parser.add_argument("--target", action="append", help="once for each kind of CPU in the cluster, such as avx2")
    parser.add_argument("--address", help="of a running cluster; the default starts one on this machine")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options, api_key = parser.parse_args(), os.environ.get("TENSORKILN_API_KEY") or None
    if options.host != "127.0.0.1" and not api_key:
        parser.error("other machines could reach that host, so set TENSORKILN_API_KEY")

    model = kiln.compile(options.model, threads=options.threads, target=options.target)
    with cluster(options.address, cpus=options.replicas * options.threads):
        from ray import serve

        serve.start(http_options={"host": options.host, "port": options.port})
        deploy(model, options.model.stem, replicas=options.replicas, threads=options.threads, api_key=api_key)
        print(f"Serving at http://{options.host}:{options.port}", flush=True)
        try:
            while True:
                time.sleep(1)
        except KeyboardInterrupt:
            serve.delete(options.model.stem)


if __name__ == "__main__":
    main()
