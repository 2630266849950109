"""Fine-tune a small chat model with LoRA, and write an adapter that plain peft loads.

pip install "tensorkiln[finetune]"
python examples/fine_tune_chat.py adapter/ --data conversations.jsonl

Each line of the data is {"messages": [...]}, and the model learns its last message. With no data it learns to turn
requests about a house into JSON.
"""

import argparse
import itertools
import json
import math
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, get_linear_schedule_with_warmup

import tensorkiln as kiln
import tensorkiln.torch

#: The label of a token that the loss leaves out.
IGNORED = -100
WORDINGS = ("Turn {state} the {device} in the {room}.", "I want the {room} {device} {state}, please.")

Conversation = list[dict[str, str]]


def house_conversations() -> list[Conversation]:
    rooms, devices = ("kitchen", "hall", "garage", "study", "bedroom", "attic"), ("light", "fan", "radio", "heater")
    conversations = []
    for wording, room, device, state in itertools.product(WORDINGS, rooms, devices, ("on", "off")):
        request = wording.format(room=room, device=device, state=state)
        reply = json.dumps({"room": room, "device": device, "state": state})
        conversations.append([{"role": "user", "content": request}, {"role": "assistant", "content": reply}])
    return conversations


def read_conversations(path: Path) -> list[Conversation]:
    try:
        lines = path.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError) as error:
        raise kiln.InputError(f"'{path}' cannot be read: {error}.") from None
    conversations = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                conversations.append(messages := json.loads(line)["messages"])
                if len(messages) < 2 or messages[-1]["role"] != "assistant":
                    raise ValueError
        except (ValueError, LookupError, TypeError):
            expected = '{"messages": [...]} with a request and then a reply of the role "assistant"'
            raise kiln.InputError(f"line {number} of '{path}' is not {expected}.") from None
    if not conversations:
        raise kiln.InputError(f"'{path}' holds no conversation.")
    return conversations


def collate(tokenizer: PreTrainedTokenizerBase, conversations: list[Conversation]) -> dict[str, torch.Tensor]:
    """Padded to the longest of them, with labels for each last message alone."""
    batch = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    prompts = tokenizer.apply_chat_template([each[:-1] for each in conversations], add_generation_prompt=True)
    starts = torch.tensor([[len(tokens)] for tokens in prompts["input_ids"]])
    is_learnt = batch["attention_mask"].bool() & (torch.arange(batch["input_ids"].shape[1]) >= starts)
    return {**batch, "labels": batch["input_ids"].where(is_learnt, IGNORED)}


def train(model: PeftModel, loader: DataLoader, options: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], options.lr)
    updates = options.epochs * math.ceil(len(loader) / options.accumulate)
    scheduler = get_linear_schedule_with_warmup(optimizer, updates // 10, updates)
    step = tensorkiln.torch.train_step(
        model.train(),
        lambda outputs, _: outputs.loss,
        optimizer,
        options.device,
        max_grad_norm=1.0,
        accumulate=options.accumulate,
    )
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")) as progress:
        task = progress.add_task("compiling", total=options.epochs * len(loader), loss="")
        for epoch in range(1, options.epochs + 1):
            for number, batch in enumerate(loader, 1):
                with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
                    loss = step(batch)
                if number == len(loader):
                    step.flush()
                if not step.accumulated:
                    scheduler.step()
                progress.update(task, advance=1, description=f"epoch {epoch}", loss=f"loss {loss:.4f}")
            model.save_pretrained(options.output)


def reply(model: PeftModel, tokenizer: PreTrainedTokenizerBase, messages: Conversation) -> str:
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.eval().generate(**prompt, max_new_tokens=40, do_sample=False, use_cache=True)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def fine_tune(options: argparse.Namespace) -> str:
    """Returns the reply to the first conversation, from the adapter as peft loads it."""
    conversations = read_conversations(options.data) if options.data else house_conversations()
    torch.manual_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    if options.checkpointing:
        base.activation_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=options.rank, lora_alpha=2 * options.rank, task_type="CAUSAL_LM"))
    loader = DataLoader(conversations, options.batch_size, shuffle=True, collate_fn=partial(collate, tokenizer))
    train(model, loader, options)

    loaded, request = PeftModel.from_pretrained(model.unload(), options.output), conversations[0][:-1]
    print(f"The adapter is in '{options.output}'.\n> {request[-1]['content']}")
    print(answer := reply(loaded, tokenizer, request))
    return answer


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but it is {number}")
    return number


def main(arguments: list[str] | None = None) -> str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the adapter's folder, which is written after each epoch")
    parser.add_argument("--data", type=Path, help="conversations, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a repository or a folder")
    parser.add_argument("--device", default="cpu", help="cpu, opencl or opencl:N")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--accumulate", type=positive, default=2, help="batches for each update")
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--bf16", action="store_true", help="multiply in bf16")
    parser.add_argument("--checkpointing", action="store_true", help="compute activations again, to save memory")
    try:
        return fine_tune(parser.parse_args(arguments))
    except kiln.Error as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
