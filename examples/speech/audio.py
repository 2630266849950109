"""Reading and resampling sound files, and Kaldi's log-mel filter-bank features."""

from pathlib import Path

import kaldi_native_fbank as kaldi
import numpy as np
import soundfile
import soxr

from examples.speech import SpeechError

SAMPLE_RATE = 16_000
MEL_BINS = 80

_INT16_SCALE = 32768


def read_audio(file: Path) -> np.ndarray:
    """One channel at 16 kHz, between -1 and 1, from any file that libsndfile reads."""
    try:
        with file.open("rb") as stream:
            channels, rate = soundfile.read(stream, dtype="float32", always_2d=True)
    except OSError as error:
        raise SpeechError(f"cannot read '{file}': {error.strerror}.") from None
    except soundfile.LibsndfileError as error:
        raise SpeechError(f"cannot read '{file}': {error.error_string} Convert it to WAV, FLAC, Ogg or MP3.") from None
    if not np.isfinite(channels).all():
        raise SpeechError(f"'{file}' is damaged: some of its samples are NaN or infinite.")
    samples = channels.mean(axis=1)
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)


class FilterBanks:
    """Kaldi's log-mel features of streamed audio: a frame of 25 ms for every 10 ms."""

    def __init__(self) -> None:
        options = kaldi.FbankOptions()
        options.frame_opts.dither = 0
        options.mel_opts.num_bins = MEL_BINS
        self._banks = kaldi.OnlineFbank(options)
        self._given = 0

    def accept(self, samples: np.ndarray) -> np.ndarray:
        """The frames that these samples complete."""
        self._banks.accept_waveform(SAMPLE_RATE, (samples * _INT16_SCALE).tolist())
        ready = range(self._given, self._banks.num_frames_ready)
        frames = np.array([self._banks.get_frame(index) for index in ready], np.float32).reshape(-1, MEL_BINS)
        self._banks.pop(len(ready))
        self._given = ready.stop
        return frames
