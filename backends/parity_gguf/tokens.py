"""Holds a file's tokenizer, end tokens and chat template against the original's."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gguf
import tokenizers

from parity.adapter import AWKWARD_TEXTS, Difference, Gap, from_first_difference, listing, other_chats
from parity_gguf.build import Build
from parity_gguf.files import File

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WORDS_AND_LINES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe")
# How the commonest pre-tokenizers split a text, one pattern after the other. This stands in where llama.cpp is absent.
_SPLITS = {
    "default": [r"[\p{P}\$\+<=>\^~\|]+", _WORDS, r"\p{N}+", r"[0-9]{3}"],
    **{name: [_WORDS] for name in ("gpt-2", "phi-2", "mpt", "olmo")},
    **{name: [r"\p{N}", _WORDS] for name in ("smollm", "starcoder", "refact", "command-r")},
    **{name: [_WORDS_AND_LINES % ""] for name in ("qwen2", "deepseek-r1-qwen", "stablelm2")},
    **{name: [_WORDS_AND_LINES % "{1,3}"] for name in _LLAMA_3},
}
_TEMPLATE = "tokenizer.chat_template"


class _Encoded(NamedTuple):
    ids: list[list[int]]
    ends: set[int] | None = None
    """The tokens at which llama.cpp stops. It also knows many by their text."""


def token_differences(
    file: File, model: Any, tokenizer: Any, build: Build | None, timeout: float
) -> Iterator[Difference | Gap]:
    texts = _texts(file, tokenizer, len(file.metadata["tokenizer.ggml.tokens"]))
    encoded = _by_llama_cpp(file, texts, build, timeout) if build else _by_imitation(file, texts)
    if vocabulary := list(_vocabulary(file, tokenizer, model.config.get_text_config(decoder=True).vocab_size)):
        yield from vocabulary
    elif encoded is None:
        yield Gap.unavailable("how the tokenizer splits text", f"only llama.cpp can run {_described(file)}")
    else:
        rows = zip(texts, encoded.ids, tokenizer(texts)["input_ids"], strict=True)
        for text, own, wanted in [row for row in rows if row[1] != row[2]][:1]:
            how = f"({_described(file)}) encodes {text!a:.80} as {from_first_difference(own, wanted)}"
            yield Difference("tokenizer", how)
    start, due = file.metadata.get("tokenizer.ggml.bos_token_id"), tokenizer.bos_token_id
    if start is not None and due is not None and start not in (due, getattr(model.config, "bos_token_id", None)):
        yield Difference.of("tokenizer.bos_token_id", start, due)
    yield from _end_tokens(file, model, tokenizer, encoded and encoded.ends)
    yield from _chat_templates(file, tokenizer)


def _described(file: File) -> str:
    kind = file.metadata["tokenizer.ggml.model"]
    pre = file.metadata.get("tokenizer.ggml.pre", "default")
    return f"the pre-tokenizer {pre!r}" if kind == "gpt2" else f"a tokenizer of the kind {kind!r}"


def _texts(file: File, tokenizer: Any, size: int) -> list[str]:
    """Awkward texts, each added token, and the text of every token, which reaches every merge."""
    added = sorted(token for token, number in tokenizer.get_added_vocab().items() if number < size)
    words = tokenizer.batch_decode([[number] for number in range(min(size, len(tokenizer)))])
    texts = [*AWKWARD_TEXTS, *added]
    is_sentencepiece = file.metadata["tokenizer.ggml.model"] == "llama"
    if is_sentencepiece and file.metadata.get("tokenizer.ggml.add_space_prefix", True):
        # SentencePiece and transformers disagree on the space before a text and after a special token, for any file.
        texts = [text.lstrip() for text in (*texts, *words)]
    else:
        texts += [*(f"{token}a {token} b{token}\n{token}{token}" for token in added), *words]
    # No GGUF file can ask for Unicode normalization, so the texts come composed.
    if "NFC" in repr(getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)):
        texts = [*map(tokenizers.normalizers.NFC().normalize_str, texts)]
    return texts


def _by_llama_cpp(file: File, texts: Sequence[str], build: Build, timeout: float) -> _Encoded:
    given = b"".join(b"%d:%s" % (len(text), text) for text in map(str.encode, texts))
    ends, *ids = ([*map(int, line[1:])] for line in build.drive(["tokenize", file.path], given, timeout))
    return _Encoded(ids, {*ends})


def _by_imitation(file: File, texts: Sequence[str]) -> _Encoded | None:
    held = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    if held["model"] != "gpt2" or (pre := held.get("pre", "default")) not in _SPLITS:
        return None
    ids = {token: number for number, token in enumerate(held["tokens"])}
    merges = [pair for merge in held.get("merges", ()) if "".join(pair := tuple(merge.split(" ", 1))) in ids]
    own = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=pre in _LLAMA_3))
    steps = tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    own.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    whole = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    own.add_tokens([token for token, kind in zip(ids, held.get("token_type", ()), strict=False) if kind in whole])
    first = [held.get("bos_token_id", -1)] if held.get("add_bos_token", pre in _LLAMA_3) else []
    last = [held.get("eos_token_id", -1)] if held.get("add_eos_token") else []
    return _Encoded([[*first, *encoding.ids, *last] for encoding in own.encode_batch(list(texts))])


def _vocabulary(file: File, tokenizer: Any, size: int) -> Iterator[Difference]:
    """A converter may spell the spaces of an added token as they are."""
    own = file.metadata["tokenizer.ggml.tokens"]
    for number, token in sorted((number, token) for token, number in tokenizer.get_vocab().items() if number < size):
        if number >= len(own):
            yield Difference("tokenizer", f"has only {len(own):,} tokens, and so lacks {token!a}")
            return
        if own[number].replace("\u2581", " ") != token.replace("\u2581", " "):
            yield Difference("tokenizer", f"has {own[number]!a} as token {number}, and the original has {token!a}")
            return


def _end_tokens(file: File, model: Any, tokenizer: Any, ends: set[int] | None) -> Iterator[Difference | Gap]:
    def ids_of(holder: Any) -> set[int]:
        given = getattr(holder, "eos_token_id", None)
        return {given} if isinstance(given, int) else {*(given or ())}

    def named(ids: set[int]) -> str:
        return listing([f"{number} ({tokenizer.decode([number])!a})" for number in sorted(ids)])

    subject, config = "generation_config.eos_token_id", model.config.get_text_config(decoder=True)
    due = ids_of(getattr(model, "generation_config", None)) or ids_of(config)
    known = due | ids_of(config) | ids_of(tokenizer)
    own = {
        file.metadata[key]
        for end in ("eos", "eot", "eom")
        if (key := f"tokenizer.ggml.{end}_token_id") in file.metadata
    }
    if known and (eos := file.metadata.get("tokenizer.ggml.eos_token_id", min(known))) not in known:
        yield Difference(subject, f"(the end token) is {named({eos})}, and the original ends at {named(known)}")
    elif words := own - known - {*tokenizer.get_added_vocab().values()}:
        yield Difference(subject, f"(the end tokens) has the ordinary token {named(words)}")
    elif ends is not None and due - ends:
        yield Difference(subject, f"(the end tokens) lacks {named(due - ends)}, so llama.cpp would not stop there")
    elif ends is None and due - own:
        yield Gap.unavailable(subject, f"only llama.cpp can tell whether it stops at {named(due - own)}")


def _chat_templates(file: File, tokenizer: Any) -> Iterator[Difference | Gap]:
    templates = {key[len(_TEMPLATE) + 1 :] or "default": text for key, text in file.metadata.items()
                 if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")}  # fmt: skip
    if tokenizer.chat_template and not templates:
        yield Gap.unavailable(_TEMPLATE, "the file has none, so llama.cpp must be given one to chat")
        return
    own = copy.copy(tokenizer)
    own.chat_template = templates
    yield from other_chats(own, tokenizer)
