"""Piper speaks: VOICE TEXT [steady]. Prints the samples as JSON."""

import json
import sys

from piper import PiperVoice, SynthesisConfig

voice, text, *steady = sys.argv[1:]
configuration = SynthesisConfig(noise_scale=0, noise_w_scale=0) if steady else None
(chunk,) = PiperVoice.load(voice).synthesize(text, configuration)
print(json.dumps(chunk.audio_float_array.tolist()))
