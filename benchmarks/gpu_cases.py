"""The products and models of `benchmarks.gpu`, with seeded weights."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeAlias

import onnx
import torch
from torch import nn

from benchmarks.resnets import Block, resnet50

SIDE = 4096
#: With residual branches as strong as their shortcuts, seeded weights amplify each rounding far more than trained ones.
BRANCH_SCALE = 0.2
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

#: By name: a title, and what makes the case.
Cases: TypeAlias = dict[str, tuple[str, Callable[[], "Case"]]]


class Case(NamedTuple):
    module: nn.Module
    inputs: tuple[torch.Tensor, ...]
    #: PyTorch runs a copy of the module in this type, and Tensorkiln compiles the module with this precision.
    dtype: torch.dtype = torch.float32
    precision: str | None = None
    #: What Tensorkiln compiles, if not the module.
    source: onnx.ModelProto | None = None
    #: The type in which PyTorch computes the reference.
    exact: torch.dtype = torch.float32


class Calling(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], module: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(self.module, *inputs)


def matmul(dtype: torch.dtype) -> Case:
    return Case(Calling(lambda _, a, b: a @ b), tuple(torch.randn(2, SIDE, SIDE).to(dtype)), dtype, exact=torch.float64)


class IntegerLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-128, 128, (SIDE, SIDE), dtype=torch.int8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch._int_mm(x.view(torch.int8), self.weight.T)


def integer_matmul() -> Case:
    """By constant weights, as in a quantised model. The codes are below 128, since PyTorch takes them to be signed."""
    module = IntegerLinear()
    source = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        product (uint8[{SIDE}, {SIDE}] x) => (int32[{SIDE}, {SIDE}] y) {{ y = MatMulInteger(x, w) }}""")
    source.graph.initializer.append(onnx.numpy_helper.from_array(module.weight.T.numpy(), "w"))
    return Case(module, (torch.randint(128, (SIDE, SIDE), dtype=torch.uint8),), torch.int8, source=source)


def on_images(module: nn.Module, batch: int) -> Case:
    # Seeded weights give finite results only once the batch norms have seen some data.
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = None
    module.train()(torch.randn(4, 3, 224, 224))
    return Case(module, (torch.randn(batch, 3, 224, 224),))


def resnet(batch: int) -> Case:
    module = resnet50()
    for block in (each for each in module.modules() if isinstance(each, Block)):
        block.branch[-1].weight.fill_(BRANCH_SCALE)
    return on_images(module, batch)


def attend(heads: int, qkv: torch.Tensor) -> torch.Tensor:
    queries, keys, values = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    return nn.functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Bert(nn.Module):
    """BERT-base. The encoders of `transformers` take twice as long or more in a CUDA graph, which would flatter us."""

    def __init__(self, width: int = 768, heads: int = 12, depth: int = 12) -> None:
        super().__init__()
        self.heads, self.words, self.norm = heads, nn.Embedding(30522, width), nn.LayerNorm(width)
        self.positions = nn.Parameter(torch.randn(512, width))
        self.layers = nn.ModuleList(self._layer(width) for _ in range(depth))

    @staticmethod
    def _layer(width: int) -> nn.ModuleList:
        attention = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)
        return nn.ModuleList([*attention, feed_forward(width), nn.LayerNorm(width)])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.words(ids) + self.positions[: ids.shape[1]])
        for qkv, project, first_norm, mlp, second_norm in self.layers:
            x = first_norm(x + project(attend(self.heads, qkv(x))))
            x = second_norm(x + mlp(x))
        return x


def bert(batch: int) -> Case:
    return Case(Bert(), (torch.randint(30000, (batch, 128)),))


class VisionTransformer(nn.Module):
    """ViT-B/16."""

    def __init__(self, width: int = 768, heads: int = 12, depth: int = 12) -> None:
        super().__init__()
        self.heads, self.patches, self.norm = heads, nn.Conv2d(3, width, 16, 16), nn.LayerNorm(width)
        self.first, self.positions = (nn.Parameter(torch.randn(1, tokens, width) / 50) for tokens in (1, 197))
        self.layers = nn.ModuleList(self._layer(width) for _ in range(depth))

    @staticmethod
    def _layer(width: int) -> nn.ModuleList:
        qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        mlp = nn.Sequential(nn.LayerNorm(width), feed_forward(width))
        return nn.ModuleList([qkv, nn.Linear(width, width), mlp])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.positions
        for qkv, project, mlp in self.layers:
            x = x + project(attend(self.heads, qkv(x)))
            x = x + mlp(x)
        return self.norm(x)


def vit(batch: int) -> Case:
    return Case(VisionTransformer(), (torch.randn(batch, 3, 224, 224),))


def unet() -> Case:
    """At batch 2, as classifier-free guidance runs it."""
    from benchmarks.exports.diffusion_networks import sd15_unet

    inputs = torch.randn(2, 4, 64, 64), torch.full((2,), 500), torch.randn(2, 77, 768)
    return Case(Calling(lambda model, *x: model(*x).sample, sd15_unet()), inputs)


def decoder() -> Case:
    from benchmarks.exports.diffusion_networks import Decoder, sd15_vae

    return Case(Decoder(sd15_vae()), (torch.randn(1, 4, 128, 128),))


def features_of(model: nn.Module) -> nn.Module:
    return Calling(lambda model, x: model(x).last_hidden_state, model)


def from_transformers(name: str, batch: int, **settings: object) -> Case:
    from transformers import AutoConfig, AutoModel

    return on_images(features_of(AutoModel.from_config(AutoConfig.for_model(name, **settings))), batch)


def regnet() -> Case:
    from transformers import RegNetConfig, RegNetModel

    model = RegNetModel(RegNetConfig())
    for block in (block for stage in model.encoder.stages for block in stage.layers):
        block.layer[-1].normalization.weight.fill_(BRANCH_SCALE)
    return on_images(features_of(model), 8)


def convnext() -> Case:
    """Its layer scales start at 1e-6, which fp16 cannot hold. Training leaves them near 1."""
    return from_transformers("convnext", 32, layer_scale_init_value=0.5)


def whisper_encoder() -> Case:
    from transformers import WhisperConfig, WhisperModel

    config = WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048)
    config.decoder_layers = 0
    return Case(features_of(WhisperModel(config).encoder), (torch.randn(1, 80, 3000),))


def reduced(make: Callable[[], Case], precision: str) -> Case:
    return make()._replace(dtype=HALF_TYPES[precision], precision=precision)


def in_precisions(precisions: Iterable[str], models: Cases) -> Cases:
    return {
        f"{name}-{precision}": (f"{title}, {precision}", partial(reduced, make, precision))
        for name, (title, make) in models.items()
        for precision in precisions
    }


PRODUCTS: Cases = {
    "matmul": ("Matmul 4096³, fp32", partial(matmul, torch.float32)),
    "matmul-fp16": ("Matmul 4096³, fp16", partial(matmul, torch.float16)),
    "matmul-bf16": ("Matmul 4096³, bf16", partial(matmul, torch.bfloat16)),
    "matmul-int8": ("Matmul 4096³, int8", integer_matmul),
}
_MODELS: Cases = {
    "resnet50": ("ResNet-50", partial(resnet, 1)),
    "resnet50-batch-32": ("ResNet-50, batch 32", partial(resnet, 32)),
    "vit": ("ViT-B", partial(vit, 1)),
    "vit-batch-32": ("ViT-B, batch 32", partial(vit, 32)),
    "bert": ("BERT-base, 128 tokens", partial(bert, 1)),
    "bert-batch-32": ("BERT-base, 128 tokens, batch 32", partial(bert, 32)),
    "sd15-unet": ("Stable Diffusion 1.5 UNet, batch 2", unet),
}
IN_FP32: Cases = {name: _MODELS[name] for name in ("resnet50", "resnet50-batch-32", "bert")} | {
    "sd15-vae-1024": ("Stable Diffusion 1.5 VAE decoder, to 1024×1024", decoder)
}
IN_16_BITS = in_precisions(HALF_TYPES, _MODELS)
#: No kernel or cost was fitted to these.
UNTUNED = in_precisions(
    ["fp16"],
    {
        "swin": ("Swin-T, batch 8", partial(from_transformers, "swin", 8)),
        "regnet": ("RegNetY-4GF, batch 8", regnet),
        "whisper-encoder": ("Whisper-base's encoder", whisper_encoder),
    },
)
DEPTHWISE = in_precisions(["fp16"], {"convnext": ("ConvNeXt-T, batch 32", convnext)})
CASES = PRODUCTS | IN_FP32 | IN_16_BITS | DEPTHWISE | UNTUNED
