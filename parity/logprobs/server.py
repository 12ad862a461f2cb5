"""Has a running server generate rollouts, in llama-server's protocol, SGLang's, or OpenAI's with vLLM's extensions."""

import itertools
import re
from collections import Counter
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

from parity.common.errors import InvalidArgument
from parity.logprobs.connection import Connection
from parity.logprobs.rollouts import Rollout
from parity.results.text import listing
from parity.suite.budgets import Noise

# The log-probabilities from before and after these settings are the same, so it does not matter which a server gives.
_PLAIN = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_Reply = tuple[list[int], list[Any], list[Any]]
"""The new tokens, their log-probabilities, and those of the prompt from its second token on, if it was scored."""


class Server:
    """`model` is the name to ask for, unless the address ends in #NAME or the server has only one."""

    def __init__(self, connection: Connection, model: str, tokenizer: Any) -> None:
        self._connection, self._model, self._tokenizer = connection, connection.fragment or model, tokenizer

    @cached_property
    def _card(self) -> dict[str, Any]:
        reply = self._connection.request("/v1/models", optional=True)
        listed = reply.get("data") if isinstance(reply, dict) else None
        cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
        named = [card for card in cards if card.get("id") == self._model]
        if not named and len(cards) > (not self._connection.fragment):
            names = listing([str(card.get("id")) for card in cards], 8)
            raise self._connection.error(f"serves {names}. Choose one by ending the address in #NAME.")
        return next(iter(named or cards), {"id": self._model})

    @property
    def kind(self) -> str:
        return {"llamacpp": "llama-server", "sglang": "SGLang", "vllm": "vLLM"}.get(str(self._card.get("owned_by")), "")

    @cached_property
    def _meta(self) -> dict[str, Any]:
        return meta if isinstance(meta := self._card.get("meta"), dict) else {}

    @property
    def most_positions(self) -> int | None:
        found = self._card.get("max_model_len") or self._meta.get("n_ctx")
        return found if isinstance(found, int) else None

    @cached_property
    def precision(self) -> tuple[str, Noise]:
        """What it seems to compute in. Only llama-server tells, by the name and the size of its file."""
        if self.kind != "llama-server":
            return "bfloat16", Noise()
        settings = self._connection.request("/props", optional=True) or {}
        name = PureWindowsPath(settings.get("model_path") or "").name.lower()
        bits = 8 * self._meta.get("size", 2) / self._meta.get("n_params", 1)
        if bits > 12:
            # Its cache is in float16 whatever the file's type.
            return "float16" if bits > 24 or re.search(r"(?<!b)fp?16", name) else "bfloat16", Noise()
        named = re.search(r"q([2-8])_", name)
        weights = f"int{named[1] if named else min(max(int(bits - 0.5), 2), 8)}"
        return "float16", Noise(weights=weights, group_size=32, activations="int8", per_token=True)

    def rollout(self, name: str, prompt: list[int], count: int, seed: int) -> Rollout:
        """Up to `count` new tokens. Those of the prompt are judged too, if the server can score them."""
        ask = {"llama-server": self._of_llama_server, "SGLang": self._of_sglang}.get(self.kind, self._of_openai)
        try:
            tokens, logprobs, scored = ask(prompt, count, seed)
        except InvalidArgument:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._connection.error(
                f"gave a reply without the tokens' log-probabilities ({type(error).__name__}: {error}). Start it so "
                "that it returns them, or save rollouts to a file and check that."
            ) from None
        is_whole = len(tokens) == len(logprobs) and len(scored) in (0, len(prompt) - 1)
        if not is_whole or any(type(token) is not int or not 0 <= token < 2**31 for token in tokens):
            raise self._connection.error(
                "gave a reply whose tokens and log-probabilities do not match in number or kind."
            )
        return Rollout.of(name, prompt + tokens, scored + logprobs)

    def _of_llama_server(self, prompt: list[int], count: int, seed: int) -> _Reply:
        request = {"prompt": prompt, "n_predict": count, "n_probs": 1, "return_tokens": True, "seed": seed}
        request |= _PLAIN | {"top_k": 0, "repeat_penalty": 1.0, "post_sampling_probs": False}
        # It fails on tokens that are part of a character. Banning them changes no log-probability that it reports.
        request["logit_bias"] = [[n, False] for n, text in enumerate(self._texts) if "\ufffd" in text]
        reply = self._connection.request("/completion", request)
        tokens, entries = reply["tokens"], reply["completion_probabilities"]
        self._require_whole(not reply.get("truncated") and (len(tokens) == count or reply["stop_type"] != "limit"))
        pairs = itertools.takewhile(lambda pair: pair[0] == pair[1]["id"], zip(tokens, entries, strict=False))
        logprobs = [float(entry["logprob"]) for _, entry in pairs]
        return tokens[: len(logprobs)], logprobs, []

    def _of_sglang(self, prompt: list[int], count: int, seed: int) -> _Reply:
        sampling = _PLAIN | {"max_new_tokens": count, "top_k": -1, "repetition_penalty": 1.0}
        request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
        facts = self._connection.request("/generate", request)["meta_info"]
        new, given = facts["output_token_logprobs"], facts.get("input_token_logprobs") or []
        self._require_whole(len(new) == count or (facts.get("finish_reason") or {}).get("type") == "stop")
        return [one[1] for one in new], [float(one[0]) for one in new], [float(one[0]) for one in given[1:]]

    def _of_openai(self, prompt: list[int], count: int, seed: int) -> _Reply:
        request = {"model": self._card["id"], "prompt": prompt, "max_tokens": count, "logprobs": 1, "seed": seed}
        request |= _PLAIN | {"top_k": -1, "repetition_penalty": 1.0, "prompt_logprobs": 0}
        request |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        choice = self._connection.request("/v1/completions", request)["choices"][0]
        logprobs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
        self._require_whole(len(logprobs) == count or choice.get("finish_reason") == "stop")
        if not (tokens := choice.get("token_ids")):
            texts = choice["logprobs"]["tokens"]
            tokens = [int(text[9:]) if text.startswith("token_id:") else self._ids.get(text) for text in texts]
            if None in tokens and len(tokens) == len(logprobs):
                # Nothing can be judged after a text that stands for no one token.
                tokens, logprobs = tokens[: tokens.index(None)], logprobs[: tokens.index(None)]
        given = zip(prompt[1:], (choice.get("prompt_logprobs") or [])[1:], strict=False)
        return tokens, logprobs, [float(entry[str(token)]["logprob"]) for token, entry in given]

    def _require_whole(self, is_whole: bool) -> None:
        if not is_whole:
            raise self._connection.error(
                "truncated a prompt or its reply. Give it a longer context, or shorten the prompts with --seq."
            )

    @cached_property
    def _texts(self) -> list[str]:
        return self._tokenizer.batch_decode([[n] for n in range(len(self._tokenizer))]) if self._tokenizer else []

    @cached_property
    def _ids(self) -> dict[str, int]:
        """For a server that gives no ids. Texts that stand for several tokens are left out."""
        if (
            self._texts
            and "".join(self._texts[n] for n in self._tokenizer.encode("a b", add_special_tokens=False)) != "a b"
        ):
            return {}  # It drops the space that a token begins with, so one text would be taken for another.
        counts = Counter(self._texts)
        return {text: n for n, text in enumerate(self._texts) if counts[text] == 1}
