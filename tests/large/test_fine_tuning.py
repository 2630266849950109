"""transformers' and peft's models as they are, through `train_step` and through Trainer, against eager PyTorch."""

import copy
import json

import pytest
import torch

import tensorkiln.torch
from tensorkiln.torch.options import BackendOptions

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")]

BERT, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES, ACCUMULATE, ROWS, MAX_GRAD_NORM = 20, 2, 2, 0.5
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TINY = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    # Guard bytes would have each step copy all weights and moments.
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
    torch.manual_seed(0)
    torch.compiler.reset()


def loss_of(outputs, _):
    return outputs.loss


def adamw(model, rate):
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate, weight_decay=0.0)


def eager_losses(model, batches, rate):
    optimizer, losses = adamw(model.train(), rate), []
    for number, batch in enumerate(batches, 1):
        ((loss := model(**batch).loss) / ACCUMULATE).backward()
        losses.append(loss.item())
        if number % ACCUMULATE == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def counted_builds(monkeypatch):
    builds, build = [], BackendOptions.compile
    monkeypatch.setattr(BackendOptions, "compile", lambda *given: builds.append(None) or build(*given))
    return builds


def compiled_losses(model, batches, rate, monkeypatch):
    builds = counted_builds(monkeypatch)
    settings = {"max_grad_norm": MAX_GRAD_NORM, "accumulate": ACCUMULATE, "cache": False}
    step = tensorkiln.torch.train_step(model.train(), loss_of, adamw(model, rate), **settings)
    losses = [step(batch).item() for batch in batches]
    assert len(builds) == 2, "one program for all batches, and one for the update"
    return losses


def with_lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM", **settings))


def checkpointed(model):
    model.activation_checkpointing_enable()
    return model


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, num_key_value_heads=1))


def t5():
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY, **no_dropout, bos_token_id=1, eos_token_id=1))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**TINY, image_size=16, patch_size=4))


#: Each with what it predicts.
FAMILIES = {
    "dora": (lambda: with_lora(llama(), use_dora=True), "tokens"),
    "gpt2": (gpt2, "tokens"),
    "llama": (lambda: with_lora(checkpointed(llama()), target_modules="all-linear"), "tokens"),
    "t5": (t5, "a sequence"),
    "vit": (vit, "a picture's class"),
}


def random_batch(predicts, rows, length):
    if predicts == "a picture's class":
        return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[0, -2:] = 0
    tokens = torch.randint(3, 99, (rows, length)) * mask
    labels = {
        "tokens": tokens.where(mask == 1, -100),
        "a sequence": torch.randint(3, 99, (rows, length // 2 + 2)),
    }
    return transformers.BatchEncoding({"input_ids": tokens, "attention_mask": mask, "labels": labels[predicts]})


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_of_other_families(family, monkeypatch):
    new_model, predicts = FAMILIES[family]
    model, shapes = new_model(), [(4, 9), (4, 13), (3, 6), (4, 21), (2, 40), (4, 5)]
    batches = [random_batch(predicts, *shape) for shape in shapes]
    expected = eager_losses(copy.deepcopy(model), batches, 1e-2)
    assert compiled_losses(model, batches, 1e-2, monkeypatch) == pytest.approx(expected, abs=1e-4)


def trained_job(name):
    """A model, its rate, its examples and their collator. A review says whether something was good."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    things, times = ("film", "long book", "last meal of the trip", "play", "new song"), ("", " today", " in the end")
    verdicts = ("dull", "wonderful"), ("a waste of time", "good"), ("bad", "a real joy")
    reviews = [
        (f"The {things[n % 5]} was {verdicts[n // 5 % 3][n % 2]}{times[n // 7 % 3]}.", n % 2)
        for n in range(UPDATES * ACCUMULATE * ROWS)
    ]
    if name == SMOLLM2:
        model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return model, 1e-3, [dict(tokenizer(text)) for text, _ in reviews], collator
    model = transformers.BertForSequenceClassification.from_pretrained(name, **NO_DROPOUT)
    examples = [{**tokenizer(text), "labels": label} for text, label in reviews]
    return model, 2e-5, examples, transformers.DataCollatorWithPadding(tokenizer)


def assert_follows(losses, expected):
    error = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    print(f"The loss goes from {expected[0]:.4f} to {expected[-1]:.4f}, and ours is within {error:.1e}.")
    assert losses == pytest.approx(expected, abs=1e-3)
    assert sum(expected[-4:]) < sum(expected[:4]) - 0.1


@pytest.mark.parametrize("name", [BERT, SMOLLM2])
def test_twenty_updates_through_train_step(name, monkeypatch):
    model, rate, examples, collator = trained_job(name)
    batches = [collator(examples[start : start + ROWS]) for start in range(0, len(examples), ROWS)]
    expected = eager_losses(copy.deepcopy(model), batches, rate)
    assert_follows(compiled_losses(model, batches, rate, monkeypatch), expected)


def trainer_losses(name, folder, *, is_compiled):
    model, rate, examples, collator = trained_job(name)
    if is_compiled:
        model.compile(backend="tensorkiln", dynamic=True)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=UPDATES,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATE,
        max_grad_norm=MAX_GRAD_NORM,
        learning_rate=rate,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, collator, examples)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", [BERT, SMOLLM2])
def test_twenty_updates_through_trainer(name, tmp_path, monkeypatch):
    expected = trainer_losses(name, tmp_path, is_compiled=False)
    builds = counted_builds(monkeypatch)
    assert_follows(trainer_losses(name, tmp_path, is_compiled=True), expected)
    # A forward and a backward graph. A classifier sets its `problem_type` in its first call, and is traced again.
    assert len(builds) == (2 if name == SMOLLM2 else 4)


def test_the_example_writes_an_adapter_that_peft_loads(tmp_path):
    from examples.fine_tune_chat import main

    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(SMOLLM2), tmp_path / "model"
    sizes = TINY | {"vocab_size": len(tokenizer), "hidden_size": 64, "initializer_range": 0.3}
    config = transformers.LlamaConfig(**sizes, eos_token_id=tokenizer.eos_token_id)
    for each in (transformers.LlamaForCausalLM(config), tokenizer):
        each.save_pretrained(folder)
    requests = ["Hello", "Good day to you", "Who is there?", "Hi", "Is anyone in?", "Hey there"]
    lines = [{"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": "Ahoy"}]} for x in requests]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    adapter, settings = str(tmp_path / "adapter"), ["--epochs=25", "--lr=0.02", "--rank=16", "--checkpointing"]
    assert main([adapter, f"--model={folder}", f"--data={data}", *settings]) == "Ahoy"

    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    prompt = tokenizer.apply_chat_template(lines[1]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=5)[0], skip_special_tokens=True).endswith("\nAhoy")


@pytest.mark.parametrize("text", ["", "{", '{"messages": [{"role": "user", "content": "Hello"}]}'])
def test_the_example_names_bad_data(text, tmp_path, capsys):
    from examples.fine_tune_chat import main

    (data := tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(SystemExit):
        main([str(tmp_path), f"--data={data}"])
    assert ("line 1 of" if text else "holds no conversation") in capsys.readouterr().err
