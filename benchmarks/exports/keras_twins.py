"""Export PyTorch's versions of the Keras networks: `python -m benchmarks.exports.keras_twins NETWORK FILE`.

Only their speed is compared, so the weights are as they are initialised.
"""

import sys

import torch
import transformers
from transformers import AutoModelForImageClassification


class Classifier(torch.nn.Module):
    def __init__(self, config: transformers.PretrainedConfig) -> None:
        super().__init__()
        config.num_labels = 1000
        self.model = AutoModelForImageClassification.from_config(config)
        # The signal would fade into subnormal numbers, and the exporter would merge equal weights.
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                torch.nn.init.kaiming_normal_(parameter)
            else:
                torch.nn.init.normal_(parameter, 0 if name.endswith("bias") else 0.7, 0.05)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


class Recurrent(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(30522, 128)
        self.lstm = torch.nn.LSTM(128, 128, batch_first=True, bidirectional=True)
        self.gru, self.linear = torch.nn.GRU(256, 256, batch_first=True), torch.nn.Linear(256, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        packed = torch.nn.utils.rnn.pack_padded_sequence(self.embedding(x), (x != 0).sum(1), batch_first=True)
        return self.linear(self.gru(self.lstm(packed)[0])[1][0])


CONFIGS = {
    # Keras has the original, which strides in a block's first convolution.
    "resnet50": lambda: transformers.ResNetConfig(downsample_in_bottleneck=True),
    "mobilenet-v2": transformers.MobileNetV2Config,
    "efficientnet-b0": lambda: transformers.EfficientNetConfig(
        image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "convnext": transformers.ConvNextConfig,
}

if __name__ == "__main__":
    name, file = sys.argv[1:]
    torch.manual_seed(0)
    if name == "recurrent":
        module, example, axes = Recurrent(), torch.ones(1, 128, dtype=torch.int64), {0: "batch", 1: "steps"}
    else:
        module, example, axes = Classifier(CONFIGS[name]()), torch.randn(1, 3, 224, 224), {0: "batch"}
    torch.onnx.export(module.eval(), (example,), file, input_names=["x"], dynamic_axes={"x": axes}, dynamo=False)
