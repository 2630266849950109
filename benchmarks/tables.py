"""Each benchmark's figures as rows of text, for the terminal and for docs/performance.md alike."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchmarks.engines import AS_INSTALLED, LLAMA_CPP, OURS, REFERENCE, TITLES

#: The measurements of each contender on one workload.
Figures = Mapping[str, Mapping[str, Any]]
#: The text under each heading.
Row = dict[str, str]

#: The contenders of `benchmarks.training` that are Tensorkiln.
OUR_STEPS = ("train_step", "torch.compile", "ocl")
#: An operator form is slow if it takes more than this many times ONNX Runtime's time.
SLOW_FORM = 1.5


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def error(distance: float) -> str:
    if math.isinf(distance):
        return "another shape"
    return f"{distance:.3f}" if distance >= 0.0095 else f"{distance:.0e}".replace("e-0", "e-") if distance else "0"


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def head(*headings: str) -> str:
    return f"{line(*headings)}\n{'|---' * len(headings)}|"


def markdown(rows: list[Row]) -> str:
    # The fullest row sets the order of the columns.
    headings = list(dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row))
    return "\n".join([head(*headings), *(line(*(row.get(heading, "–") for heading in headings)) for row in rows)])


def ratio(figures: Figures, rivals: Iterable[str], ours: str = OURS, key: str = "median_seconds") -> float | None:
    """The fastest rival's time over ours, if both ran."""
    times = [figures[rival][key] for rival in rivals if rival in figures]
    return min(times) / figures[ours][key] if times and ours in figures else None


def against_peers(figures: Figures, ours: str = OURS, key: str = "median_seconds") -> float | None:
    """Against every other engine at our precision. A contender's name starts with its engine's."""
    peers = (name for name in figures if not name.lower().startswith(OURS) and name not in (AS_INSTALLED, *OUR_STEPS))
    return ratio(figures, peers, ours, key)


def _times(heading: str, factor: float | None) -> Row:
    return {heading: f"{factor:.2f}×"} if factor else {}


def _title(contender: str) -> str:
    return TITLES.get(contender, contender)


def speed(figures: Figures) -> list[Row]:
    row = {_title(name): duration(each["median_seconds"]) for name, each in figures.items() if name != AS_INSTALLED}
    row |= _times("Ratio", against_peers(figures))
    if "error" in figures.get(OURS, {}):
        row["Error"] = error(figures[OURS]["error"])
        if theirs := figures.get(REFERENCE, {}).get("error", 0):
            row["Error"] += f" ({error(theirs)})" * (theirs > 1e-3)
    if installed := figures.get(AS_INSTALLED):
        row[TITLES[AS_INSTALLED]] = duration(installed["median_seconds"])
        row |= _times("Ratio to it", ratio(figures, [AS_INSTALLED])) | {"Its error": error(installed["error"])}
    return [row]


def jax_models(figures: Figures) -> list[Row]:
    titles = {OURS: TITLES[OURS], "jax": "Jitted JAX", f"{OURS}-onnx": "Tensorkiln from ONNX"}
    row = {title: duration(figures[name]["median_seconds"]) for name, title in titles.items() if name in figures}
    return [row | _times("Ratio", against_peers(figures)) | {"Error": error(figures[OURS]["error"])}]


def tflite_models(figures: Figures) -> list[Row]:
    titles = {OURS: TITLES[OURS], "litert": "LiteRT", f"{OURS}-onnx": "Tensorkiln from ONNX"}
    row = {title: duration(figures[name]["median_seconds"]) for name, title in titles.items() if name in figures}
    theirs = f" ({error(figures['litert']['error'])})" if "error" in figures["litert"] else ""
    return [row | _times("Ratio", against_peers(figures)) | {"Error": error(figures[OURS]["error"]) + theirs}]


def keras_models(figures: Figures) -> list[Row]:
    titles = {OURS: TITLES[OURS], "tf.function": "tf.function", "xla": "XLA", "predict": "predict"}
    titles |= {f"{OURS}-predict": "predict after install()", f"{OURS}-onnx": "Tensorkiln from PyTorch's ONNX"}
    row = {title: duration(figures[name]["median_seconds"]) for name, title in titles.items() if name in figures}
    return [row | _times("Ratio", against_peers(figures)) | {"Error": error(figures[OURS]["error"])}]


def precisions(figures: Figures) -> list[Row]:
    int16, bf16 = f"{OURS}-int16", f"{OURS}-bf16"
    row = {title: duration(figures[name]["median_seconds"]) for title, name in (("fp32", OURS), ("int16", int16))}
    row |= _times("Against fp32 peers", against_peers(figures, int16)) | {
        "int16's error": error(figures[int16]["error"])
    }
    row |= {"bf16": duration(figures[bf16]["median_seconds"])}
    row |= _times("Against OpenVINO as installed", ratio(figures, [AS_INSTALLED], bf16))
    row |= {"bf16's error": error(figures[bf16]["error"])}
    return [row | ({"OpenVINO's error": error(figures[AS_INSTALLED]["error"])} if AS_INSTALLED in figures else {})]


def startup(figures: Figures) -> list[Row]:
    return [{name: duration(each["median_seconds"]) for name, each in figures.items()}]


def compile_time(figures: Figures) -> list[Row]:
    small, large = (figures[title]["median_seconds"] for title in ("small", "large"))
    times = {"Time": duration(small), "At four times the size": duration(large), "Ratio": f"{large / small:.1f}"}
    return [{"Count": str(figures["small"]["count"])} | times]


def memory(figures: Figures) -> list[Row]:
    moments = {
        "resident_bytes": "after one call",
        "private_bytes": "of that, not mapped from files",
        "after_sweep_bytes": "after 1,000 different sizes",
        "after_largest_bytes": "after the largest of them alone",
    }
    cells = {key: {name: size(each[key]) for name, each in figures.items() if key in each} for key in moments}
    return [{"Resident": moments[key]} | row for key, row in cells.items() if row]


def profiling(figures: Figures) -> list[Row]:
    ours = figures[OURS]
    row = {"A call": duration(ours["plain_seconds"]), "Outside its dispatches": f"{ours['host_overhead']:.1%}"}
    row |= {"Profiled dispatches over a plain call": f"{ours['dispatches_over_wall']:.1%}"}
    return [row | {"Slowed by profiling": f"{ours['slowdown']:+.1%}", "Noise": f"{ours['noise']:+.1%}"}]


def callers(figures: Figures) -> list[Row]:
    row = {name: duration(each["median_seconds"]) for name, each in figures.items()}
    return [row | _times("Ratio", ratio(figures, ["In turn"], "At once"))]


def classical(figures: Figures) -> list[Row]:
    row = {TITLES[name]: duration(figures[name]["median_seconds"]) for name in (OURS, REFERENCE)}
    row |= _times("Ratio", against_peers(figures)) | _times("As the drop-in", against_peers(figures, f"{OURS}.ort"))
    return [row | {"Error": error(figures[OURS]["error"])}]


def int8(figures: Figures) -> list[Row]:
    row = {name: duration(each["median_seconds"]) for name, each in figures.items()}
    return [row | _times("Speed-up", ratio(figures, ["fp32"], "int8")) | {"Error": error(figures["int8"]["error"])}]


def _int8_contenders(figures: Figures, key: str, cells: Callable[[Mapping[str, Any]], Row]) -> list[Row]:
    """The first contender is Tensorkiln in fp32."""
    rows = []
    for name, each in figures.items():
        rows.append(row := {"Engine": name} | cells(each))
        if len(rows) > 1 and name.startswith(TITLES[OURS]):
            row |= _times("Against fp32", ratio(figures, list(figures)[:1], name, key))
            row |= _times("Against the fastest peer", against_peers(figures, name, key))
    return rows


def quantizers(figures: Figures) -> list[Row]:
    def cells(each: Mapping[str, Any]) -> Row:
        return {"Time": duration(each["median_seconds"]), "Error": error(each["error"])}

    return _int8_contenders(figures, "median_seconds", cells)


def recognition(figures: Figures) -> list[Row]:
    def cells(each: Mapping[str, Any]) -> Row:
        return {
            "Real-time factor": f"{each['real_time_factor']:.3f}",
            "Changed": f"{each['errors']} of {each['tokens']}",
        }

    return _int8_contenders(figures, "real_time_factor", cells)


def diffusion(figures: Figures) -> list[Row]:
    ours = figures[OURS]
    row = {"Artifact": size(ours["artifact_bytes"]), "Peak memory": size(ours["peak_bytes"])}
    return [row | {"Error": error(ours["error"]), "CPU time of a call": duration(ours["cpu_seconds"])}]


def inductor(figures: Figures) -> list[Row]:
    ours, rival = figures[OURS], figures["inductor"]
    row = {TITLES[OURS]: duration(ours["median_seconds"]), "Inductor": duration(rival["median_seconds"])}
    compiling = f"{ours['compile_cpu_seconds']:.1f} s against {rival['compile_cpu_seconds']:.1f} s"
    return [row | _times("Ratio", against_peers(figures)) | {"Compiling, in CPU time": compiling}]


def first_reply(figures: Figures) -> list[Row]:
    def reply(engine: str, number: int) -> str:
        graphs = figures[engine]["graphs"][number]
        return duration(figures[engine]["seconds"][number]) + f" ({graphs} compiled)" * bool(graphs)

    titles = {OURS: TITLES[OURS], "inductor": "Inductor", "eager": "PyTorch eager"}
    return [
        {"Reply": name}
        | {title: reply(engine, number) for engine, title in titles.items()}
        | _times("Ratio to Inductor", figures["inductor"]["seconds"][number] / figures[OURS]["seconds"][number])
        for number, name in enumerate(["first", "second", "third"])
    ]


def training(figures: Figures) -> list[Row]:
    row = {name: duration(each["median_seconds"]) for name, each in figures.items()}
    ours = [name for name in figures if name in OUR_STEPS]
    for name in ours:
        row[name] += f", {factor:.2f}×" if (factor := against_peers(figures, name)) else ""
    return [row | {"Error": error(max((figures[name]["error"] for name in ours), default=0))}]


def gpu(figures: Figures) -> list[Row]:
    row = {TITLES[OURS]: duration(figures[OURS]["median_seconds"])}
    rivals = (
        ("eager", "PyTorch eager", "Ratio"),
        ("graph", "As a CUDA graph", "Ratio to it"),
        ("default graph", "With its defaults", "Ratio to that"),
    )
    for rival, title, heading in (each for each in rivals if each[0] in figures):
        row |= {title: duration(figures[rival]["median_seconds"])} | _times(heading, ratio(figures, [rival]))
    row["Error"] = error(figures[OURS]["error"])
    if "default graph" in figures:
        row["PyTorch's error"] = error(figures["default graph"]["error"])
    return [row | {"Device memory": size(figures[OURS]["device_bytes"])}]


def attention(figures: Figures) -> list[Row]:
    ours = figures[OURS]
    row = {TITLES[OURS]: duration(ours["median_seconds"]), "PyTorch": duration(figures["eager"]["median_seconds"])}
    share = f"{ours['share_of_full']:.2f}" if "share_of_full" in ours else ""
    peaks = " against ".join(size(figures[x]["peak_bytes"]) for x in (OURS, "eager") if "peak_bytes" in figures[x])
    row |= _times("Ratio", ratio(figures, ["eager"]))
    return [row | {"Of full attention": share, "Memory": peaks, "Error": error(ours["error"])}]


def ocl_diffusion(figures: Figures) -> list[Row]:
    ours, eager = figures[OURS], figures["eager"]
    row = {f"First image, {x} caches": duration(ours[f"{y}_seconds"]) for x, y in (("empty", "cold"), ("warm", "warm"))}
    row |= {"Later images": duration(ours["median_seconds"]), "Eager CUDA": duration(eager["median_seconds"])}
    memory = {f"Memory, {which} image": size(ours[f"{which}_bytes"]) for which in ("second", "tenth")}
    return [row | _times("Ratio", ratio(figures, ["eager"])) | memory | {"Error": error(ours["error"])}]


def language_speed(figures: Figures) -> list[Row]:
    ours, peer, row = figures[OURS], figures[LLAMA_CPP], {}
    for phase in "prompt", "decoding":
        row[phase.title()] = f"{ours[phase]:,.0f} against {peer[phase]:,.0f}"
        row |= _times(f"Ratio, {phase}", ours[phase] / peer[phase])
    row["Of the bandwidth"] = f"{ours['share_of_bandwidth']:.0%}"
    return [row | _times("Eight together", ours["together"] / ours["decoding"])]


def language_start(figures: Figures) -> list[Row]:
    ours, peer = figures[OURS], figures[LLAMA_CPP]
    row = {"Empty cache": duration(ours["cold_seconds"]), "Warm cache": duration(ours["median_seconds"])}
    row |= {"llama.cpp": duration(peer["median_seconds"]), "Memory": size(ours["peak_bytes"])}
    return [row | {"llama.cpp's": size(peer["peak_bytes"])}]


def language_quality(figures: Figures) -> list[Row]:
    ours, peer = figures[OURS], figures[LLAMA_CPP]
    row = {"KL divergence": f"{ours['divergence']:.4f}", "llama.cpp's": f"{peer['divergence']:.4f}"}
    row |= _times("Ours over its", ours["divergence"] / peer["divergence"])
    return [row | {"The .kiln file": size(ours["bytes"]), "The GGUF file": size(peer["bytes"])}]


def gpu_language(figures: Figures) -> list[Row]:
    ours = figures[OURS]
    titles = {"decoding": "Decoding after 512", "late_decoding": "After 4,096", "together": "Eight together"}
    titles |= {"prompt": "A prompt of 512", "long_prompt": "Of 4,096"}
    row = {title: f"{ours[key]:,.0f}" for key, title in titles.items()}
    row |= {"Weights read": f"{ours['bandwidth'] / 1e12:.2f} TB/s", "Error": error(ours["error"])}
    return [row | {"Empty cache": duration(ours["cold_seconds"]), "Warm cache": duration(ours["warm_seconds"])}]


def interfaces(figures: Figures) -> list[Row]:
    row = {"Python": duration(figures[OURS]["median_seconds"])}
    for way in "The drop-in", "torch.compile", "C library", "Server, binary", "Server, JSON":
        row |= _times(way, ratio(figures, [way]))
    return [row | {"kiln run": duration(figures["kiln run"]["median_seconds"])}]


def serving(figures: Figures) -> list[Row]:
    ours, peer = figures[OURS], figures[REFERENCE]
    rates = [each["requests_per_second"] for each in (ours, peer)]
    row = {"Requests a second": f"{rates[0]:,.0f}", TITLES[REFERENCE]: f"{rates[1]:,.0f}"}
    row |= _times("Ratio", rates[0] / rates[1])
    row["99th percentile"] = " against ".join(duration(each["p99_seconds"]) for each in (ours, peer))
    return [row | {"One client": duration(ours["alone_seconds"]), "A direct call": duration(ours["direct_seconds"])}]


def chats(figures: Figures) -> list[Row]:
    ours, peer = (figures[engine]["tokens_per_second"] for engine in (OURS, LLAMA_CPP))
    return [{"Tokens a second": f"{ours:,.0f}", "llama.cpp": f"{peer:,.0f}"} | _times("Ratio", ours / peer)]


def operators(figures: Figures) -> list[Row]:
    ours = figures[OURS]
    row = {"Forms": str(ours["forms"])} | _times("Mean slowdown", ours["mean_slowdown"])
    worst = "; ".join(f"{name.split()[0]} {slowdown:.2f}×" for name, slowdown in ours["worst"].items())
    return [row | {f"Over {SLOW_FORM}×": str(ours["slow_forms"]), "The slowest": worst}]


TABLES: dict[str, Callable[[Figures], list[Row]]] = {
    **{table.__name__: table for table in (speed, startup, memory, profiling, int8, quantizers, recognition)},
    **{table.__name__: table for table in (callers, precisions, diffusion, inductor, training, gpu, operators)},
    **{table.__name__: table for table in (language_speed, language_start, language_quality, gpu_language)},
    "attention": attention,
    "classical": classical,
    "first_reply": first_reply,
    "interfaces": interfaces,
    "serving": serving,
    "chats": chats,
    "jax_models": jax_models,
    "tflite_models": tflite_models,
    "keras_models": keras_models,
    "overhead": speed,
    "optimum_pipelines": speed,
    "gpu_startup": startup,
    "ocl_diffusion": ocl_diffusion,
    "compile_time": compile_time,
}
