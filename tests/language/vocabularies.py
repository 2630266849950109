"""Small tokenisers, trained here, each with the GGUF metadata that llama.cpp's converter would write for it."""

import inspect
import io
import json
from functools import cache

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

AWKWARD = [
    "",
    " ",
    "Hello world",
    " Hello  world   again    ",
    "a\n\n\n b\r\n\tc \n",
    " " * 70 + "x" + "\n" * 40,
    "3 33 3333333 1,234.50 ١٢٣ ½",
    "I'M sure they'll've DON'T CamelCase a/b/\n",
    "我想在apple工作1314151天～ こんにちは 한국어",  # noqa: RUF001
    "🦙 👩‍👩‍👧‍👦 🇬🇧 ✅",
    "e\u0301 \u00e9 a\u0308\u0323 \u0301 ภาษาไทย हिन्दी",
    "\x00\x01\x1b[31m\x7f\x85\u00a0\u2028\u200b\ufeff\ufffd\ufdd0\U0010ffff",
    "!!!!!!!!!!!!...----- ====\n\n",
]
_CORPUS = [*AWKWARD, *inspect.getsource(json.decoder).splitlines()] * 3

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TAIL = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#: As the models' own files have them.
PATTERNS = {
    "gpt-2": None,
    "smollm": None,
    "llama-bpe": _ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _TAIL,
    "qwen2": _ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _TAIL,
    "tekken": "|".join([*_CASED, r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*", _TAIL]),
    "gpt-4o": "|".join([*(f"{word}{_ENDING}?" for word in _CASED), r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*", _TAIL]),
}


@cache
def _trained():
    """With no cutting into words, so that merges span every boundary at which a pre-tokeniser could go wrong."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    return tokenizer.to_str()


@cache
def byte_level(pre="gpt-2"):
    """A tokeniser, and its metadata."""
    tokenizer = tokenizers.Tokenizer.from_str(_trained())
    steps = [pre_tokenizers.Split(Regex(PATTERNS[pre]), "isolated")] if PATTERNS[pre] else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (pre == "smollm")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not PATTERNS[pre])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    if pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if pre in ("llama-bpe", "tekken"):
        tokenizer.model.ignore_merges = True
        tokenizer.post_processor = processors.TemplateProcessing(f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)])
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, "[PAD0]"],
        "token_type": [3 if text in SPECIAL else 4 if text == "<think>" else 1 for text in tokens] + [5],
        "merges": [" ".join(pair) for pair in json.loads(_trained())["model"]["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    return tokenizer, _metadata(fields)


@cache
def sentencepiece(*, adds_space=True):
    """Trained as Llama 2's was, or without its leading space as Gemma's."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        add_dummy_prefix=adds_space,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids = range(model.vocab_size())
    fields = {
        "model": "llama",
        "tokens": [model.id_to_piece(n) for n in ids],
        "scores": [model.get_score(n) for n in ids],
        "token_type": [
            2 if model.is_unknown(n) else 3 if model.is_control(n) else 6 if model.is_byte(n) else 1 for n in ids
        ],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_space_prefix": adds_space,
    }
    return model, _metadata(fields)


def _metadata(fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": CHATML}
