"""Transcribe speech with a WeNet or a wav2vec2 model, and print the text, the real-time factor and the error rate."""

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tensorkiln as kiln
from examples.speech import SpeechError
from examples.speech.audio import SAMPLE_RATE, read_audio
from examples.speech.scoring import count_errors
from examples.speech.tables import read_recordings, read_table
from examples.speech.wav2vec2 import Wav2Vec2Recognizer
from examples.speech.wenet import Decoding, WenetRecognizer


def text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no text encoding '{name}'") from None
    return name


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.speech", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder with encoder.onnx, ctc.onnx, decoder.onnx and units.txt, or with wav2vec2's "
        "model.onnx and vocab.json")  # fmt: skip
    add("audio", type=Path, nargs="+", help="sound files, or lists of them named *.scp or *.txt")
    add("--text", type=Path, metavar="FILE", help="the right transcripts: on each line a name, and then its text")
    add("--encoding", type=text_encoding, default="utf-8", help="of lists and transcripts (default: %(default)s)")
    add("--precision", choices=["int8"], help="default: the model's own types")
    add("--threads", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--beam", type=int, default=Decoding.beam, metavar="N", help="for WeNet (default: %(default)s)")
    for name, default in (("ctc", Decoding.ctc_weight), ("reverse", Decoding.reverse_weight)):
        add(f"--{name}-weight", type=float, default=default, metavar="W", help="in rescoring (default: %(default)s)")
    arguments = parser.parse_intermixed_args(words)
    if arguments.beam < 1 or not 0 <= arguments.reverse_weight <= 1 or not arguments.ctc_weight >= 0:
        parser.error("--beam must be at least 1, --reverse-weight from 0 to 1, and --ctc-weight at least 0.")
    return arguments


def open_recognizer(arguments: argparse.Namespace) -> WenetRecognizer | Wav2Vec2Recognizer:
    folder, compile = arguments.model, partial(kiln.compile, precision=arguments.precision, threads=arguments.threads)
    if (folder / "encoder.onnx").exists():
        decoding = Decoding(arguments.beam, arguments.ctc_weight, arguments.reverse_weight)
        return WenetRecognizer.open(folder, decoding, compile)
    for model in (folder / "model.onnx", folder / "onnx" / "model.onnx"):
        if model.exists():
            return Wav2Vec2Recognizer(model, folder / "vocab.json", compile)
    raise SpeechError(f"'{folder}' is not a folder with WeNet's encoder.onnx or with wav2vec2's model.onnx.")


def named_recordings(files: Sequence[Path], encoding: str) -> list[tuple[str, Path]]:
    recordings = []
    for file in files:
        is_list = file.suffix.lower() in (".scp", ".txt")
        recordings += read_recordings(file, encoding).items() if is_list else [(file.stem, file)]
    return recordings


def transcribe_all(arguments: argparse.Namespace) -> None:
    recordings = named_recordings(arguments.audio, arguments.encoding)
    references = read_table(arguments.text, arguments.encoding) if arguments.text else {}
    if arguments.text and (missing := [name for name, _ in recordings if name not in references]):
        raise SpeechError(f"'{arguments.text}' has no line for '{missing[0]}'.")
    recognizer = open_recognizer(arguments)
    transcripts, audio_seconds, spent_seconds = [], 0.0, 0.0
    for name, file in recordings:
        samples, start = read_audio(file), time.perf_counter()
        try:
            transcripts.append(recognizer.transcribe(samples))
        except SpeechError as error:
            raise SpeechError(f"'{file}': {error}") from None
        spent_seconds += time.perf_counter() - start
        audio_seconds += len(samples) / SAMPLE_RATE
        print(f"{name} {transcripts[-1]}", flush=True)

    if audio_seconds:
        factor = spent_seconds / audio_seconds
        print(f"Real-time factor: {factor:.3f} ({spent_seconds:.2f} s for {audio_seconds:.2f} s)", file=sys.stderr)
    if arguments.text:
        errors, tokens = count_errors([references[name] for name, _ in recordings], transcripts)
        print(f"Error rate: {errors / max(tokens, 1):.2%} ({errors} in {tokens})", file=sys.stderr)


def main(words: Sequence[str] | None = None) -> int:
    try:
        transcribe_all(parse_arguments(words))
    except (SpeechError, kiln.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    # A Windows pipe's own encoding has no Chinese.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    sys.exit(main())
