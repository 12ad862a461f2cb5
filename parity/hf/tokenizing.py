"""Compares the tokenizer of a converted checkpoint with the original's. The examples give both models the same ids."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from parity.checks.inspection import Difference
from parity.common.errors import InvalidArgument
from parity.hf.checkpoint import Checkpoint
from parity.hf.loading import headline
from parity.hf.texts import TEXT
from parity.results.coverage import Gap

# Conversions go wrong in how text is normalized and split, which ordinary prose does not show.
AWKWARD_TEXTS = (
    "",
    "Hello world",
    " Hello  world ",
    "UPPER lower MiXed, don't, I'LL, they're...!?",
    "1 12 123 1234 12345 1234567890 3.14159 1,000,000 2024-02-29 x86_64",
    "a  b   c    d        e\t\tf \n g\n\nh\n\n\ni\r\nj\u00a0k\u3000l   ",
    "    if x[0] >= 1:\n        return {'a': b};  // c",
    "Caf\u00e9 cafe\u0301 \u00c5ngstr\u00f6m Stra\u00dfe \u0130stanbul \ufb01 \uff21\uff11 \u00bd \u00b2",
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u03b3\u03b5\u03b9\u03ac \u0645\u0631\u062d\u0628\u0627 \u0663\u0664",
    "\u4f60\u597d\uff0c\u4e16\u754c \u3053\u3093\u306b\u3061\u306f \uc548\ub155 \u0e2a\u0e27\u0e31\u0e2a",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \U0001f642 \U0001f469\u200d\U0001f4bb \u200b\x07\ufffd",
    TEXT,
)
_USER, _ASSISTANT = {"role": "user", "content": " What is 2 + 2?\n"}, {"role": "assistant", "content": "It is 4. "}
_SYSTEM = {"role": "system", "content": "Be brief."}
_TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{**_TOOL, "function": {"name": "add", "arguments": {}}}]}
_CHATS: tuple[dict[str, Any], ...] = (
    {"conversation": [_USER], "add_generation_prompt": True},
    {"conversation": [_SYSTEM, _USER, _ASSISTANT, _USER], "add_generation_prompt": True},
    {"conversation": [_USER, _ASSISTANT]},
    {"conversation": [_USER, _CALL, {"role": "tool", "name": "add", "content": "4"}], "tools": [_TOOL]},
)
_SETTINGS = ("padding_side", "truncation_side", "model_max_length")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def tokenizer_of(model: Any) -> Any:
    """The tokenizer of the checkpoint that a transformers model was loaded from, or None if that has none.

    It splits text as its tokenizer.json says. transformers rebuilds some from their class, and so drops a step such as
    SmolLM2's splitting of digits.
    """
    checkpoint = Checkpoint(model.name_or_path)
    tokenizer: Any = checkpoint.tokenizer() if model.name_or_path else None
    if hasattr(tokenizer, "backend_tokenizer") and (file := checkpoint.base.file("tokenizer.json", offline=True)):
        own = tokenizer.backend_tokenizer
        published = own.from_file(str(file))
        own.normalizer, own.pre_tokenizer = published.normalizer, published.pre_tokenizer
    return tokenizer


def tokenizer_differences(original: Checkpoint, converted: Checkpoint) -> Iterator[Difference | Gap]:
    if (unconverted := original.tokenizer()) is None:
        return
    try:
        own = converted.tokenizer()
    except InvalidArgument as error:
        yield Difference("tokenizer", f"does not load ({headline(error)})")
        return
    if own is None:
        yield Gap.unavailable("tokenizer", "the candidate has none")
        return
    for name in (*_SETTINGS, *(f"{role}_token_id" for role in _ROLES)):
        if getattr(unconverted, name) is not None and getattr(own, name) != getattr(unconverted, name):
            yield Difference.of(f"tokenizer.{name}", getattr(own, name), getattr(unconverted, name))
    if "attention_mask" in unconverted.model_input_names and "attention_mask" not in own.model_input_names:
        yield Difference.of("tokenizer.model_input_names", own.model_input_names, unconverted.model_input_names)
    yield from list(_other_ids(own, unconverted))[:1]
    yield from other_chats(own, unconverted)


def _other_ids(own: Any, unconverted: Any) -> Iterator[Difference]:
    special = sorted({*unconverted.all_special_tokens, *unconverted.get_added_vocab()})
    texts = [*AWKWARD_TEXTS, *(f"{token}a {token} b{token}\n{token}{token}" for token in special)]
    ids = sorted(unconverted.get_vocab().values())
    # The text of every token reaches every merge.
    words = unconverted.batch_decode([[token] for token in ids])
    encoded = unconverted(texts)["input_ids"]
    pairs = list(itertools.pairwise(AWKWARD_TEXTS[1:]))
    tests: list[tuple[str, Sequence[Any], Callable[[Any], Sequence[Any]]]] = [
        ("encodes", texts, lambda one: one(texts)["input_ids"]),
        ("encodes", words, lambda one: one(words, add_special_tokens=False)["input_ids"]),
        ("encodes the pair", pairs, lambda one: [one(*pair)["input_ids"] for pair in pairs]),
        (
            "gives token types to",
            pairs,
            lambda one: [one(*p, return_token_type_ids=True)["token_type_ids"] for p in pairs],
        ),
        ("decodes the token", ids, lambda one: one.batch_decode([[token] for token in ids])),
        ("decodes the ids of", texts, lambda one: one.batch_decode(encoded)),
        ("decodes, less special tokens,", texts, lambda one: one.batch_decode(encoded, skip_special_tokens=True)),
    ]
    for verb, inputs, run in tests:
        wanted, found = (_or_error(run, one) for one in (unconverted, own))
        if isinstance(found, Exception) and not isinstance(wanted, Exception):
            yield Difference("tokenizer", f"raises where the original {verb} {inputs[0]!r} ({headline(found)})")
        elif not isinstance(wanted, Exception) and found != wanted:
            given, got, expected = next(row for row in zip(inputs, found, wanted, strict=True) if row[1] != row[2])
            yield Difference("tokenizer", f"{verb} {given!a:.80} as {from_first_difference(got, expected)}")
            return


def other_chats(own: Any, unconverted: Any) -> Iterator[Difference]:
    if not unconverted.chat_template:
        return
    if not own.chat_template:
        yield Difference("tokenizer.chat_template", "is missing")
        return
    for chat in _CHATS:
        render = operator.methodcaller("apply_chat_template", **chat, tokenize=False)
        wanted, found = (_or_error(render, one) for one in (unconverted, own))
        if isinstance(wanted, str) and found != wanted:
            how = from_first_difference(found, wanted) if isinstance(found, str) else headline(found)
            yield Difference("tokenizer.chat_template", f"gives {how}")
            return


def _or_error(run: Callable[[Any], Any], tokenizer: Any) -> Any:
    """Many a tokenizer takes no pairs, and many a template no system prompt."""
    try:
        return run(tokenizer)
    except Exception as error:
        return error


def from_first_difference(got: Sequence[Any], expected: Sequence[Any]) -> str:
    same = next((n for n, pair in enumerate(zip(got, expected, strict=False)) if pair[0] != pair[1]), None)
    start = max((min(len(got), len(expected)) if same is None else same) - 2, 0)
    dots, count = ("..." if start else ""), 40 if isinstance(got, str) else 8
    return f"{dots}{got[start:][:count]!a}, where the original gives {dots}{expected[start:][:count]!a}"
