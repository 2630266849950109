"""fastembed embeds sentences: REPOSITORY SENTENCE... Prints the vectors as JSON."""

import json
import sys

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

repository, *sentences = sys.argv[1:]
folder = snapshot_download(repository, allow_patterns=["*.json", "onnx/model.onnx"])
TextEmbedding.add_custom_model(repository, PoolingType.MEAN, True, ModelSource(hf=repository), dim=384)
vectors = TextEmbedding(repository, specific_model_path=folder).embed(sentences)
print(json.dumps([vector.tolist() for vector in vectors]))
