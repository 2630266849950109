"""The fine-tuning jobs of `benchmarks.training`: transformers' own models, at full size, with seeded weights.

A step is one update: AdamW on the clipped mean of two padded batches' gradients. Dropout is off, so that losses can be
compared. The rivals have their best settings: fixed shapes, and the fused optimiser.
"""

import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import tensorkiln.torch

ACCUMULATE, MAX_GRAD_NORM = 2, 1.0

Batch = dict[str, torch.Tensor]


def bert(layers: int = 12) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(num_hidden_layers=layers, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    config.problem_type = "single_label_classification"
    return BertForSequenceClassification(config)


def smollm2_with_lora(layers: int = 30, adapted: str | None = None) -> nn.Module:
    """By default peft adapts the projections of queries and values."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    config.use_cache = False
    return get_peft_model(LlamaForCausalLM(config), LoraConfig(r=8, target_modules=adapted, task_type="CAUSAL_LM"))


class FineTuning(NamedTuple):
    title: str
    network: Callable[..., nn.Module]
    rate: float
    #: Of a batch of tokens, on a CPU and on a GPU.
    shapes: tuple[tuple[int, int], tuple[int, int]]
    predicts_tokens: bool

    def batches(self, model: nn.Module, rows: int, length: int) -> list[Batch]:
        """The first sequence of each has the whole length, and the others at least half of it."""
        batches = []
        for _ in range(ACCUMULATE):
            tokens, lengths = torch.randint(model.config.vocab_size, (rows, length)), torch.full((rows, 1), length)
            lengths[1:] -= torch.randint(length // 2, (rows - 1, 1))
            mask = torch.arange(length) < lengths
            labels = tokens.where(mask, -100) if self.predicts_tokens else torch.randint(2, (rows,))
            batches.append({"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels})
        return batches

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], self.rate, fused=True)


FINE_TUNING = {
    "bert": FineTuning("BERT-base as a classifier", bert, 1e-5, ((4, 128), (32, 128)), predicts_tokens=False),
    "smollm2": FineTuning(
        "SmolLM2-135M with LoRA", smollm2_with_lora, 1e-3, ((4, 128), (8, 256)), predicts_tokens=True
    ),
}


def compiled_update(
    job: FineTuning, model: nn.Module, batches: list[Batch], device: str, *, is_bf16: bool
) -> Callable[[], float]:
    settings = {"max_grad_norm": MAX_GRAD_NORM, "accumulate": ACCUMULATE, "cache": False}
    step = tensorkiln.torch.train_step(model, lambda outputs, _: outputs.loss, job.optimizer(model), device, **settings)

    def update() -> float:
        with torch.autocast("cpu", torch.bfloat16, is_bf16):
            losses = [step(batch) for batch in batches]
        # On a device, only this waits for the update.
        step.grad_norm.item()
        return sum(losses).item() / ACCUMULATE

    return update


def plain_update(
    job: FineTuning,
    model: nn.Module,
    batches: list[Batch],
    *,
    is_bf16: bool,
    device: str = "cpu",
    backend: str | None = None,
) -> Callable[[], float]:
    optimizer = job.optimizer(model.to(device))

    def loss_of(batch: Batch) -> torch.Tensor:
        return model(**batch).loss

    loss_of = compiled_apart(loss_of, backend) if backend else loss_of

    def update() -> float:
        total = 0
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, is_bf16):
                loss = loss_of({name: x.to(device) for name, x in batch.items()}) / ACCUMULATE
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return update


def compiled_apart(function: Callable[..., torch.Tensor], backend: str) -> Callable[..., torch.Tensor]:
    """Dynamo keeps what it compiles with the code, which would make contenders test each other's guards."""
    own = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(own, backend=backend, dynamic=False)
