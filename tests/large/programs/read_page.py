"""RapidOCR reads a picture: PICTURE. Prints its lines as JSON."""

import json
import sys

from rapidocr_onnxruntime import RapidOCR

lines, _ = RapidOCR()(sys.argv[1])
print(json.dumps([text for _, text, _ in lines]))
