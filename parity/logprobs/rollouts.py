"""Tokens with the log-probabilities that a sampler gave them, from a file or from a trainer's tensors."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from parity.common.errors import InvalidArgument
from parity.common.readers import require_no_pointer
from parity.results.text import listing

SUFFIX, VERSION, VERSION_KEY = ".jsonl", 1, "parity_rollouts_version"
_KEYS = ("prompt_ids", "token_ids", "logprobs")


@dataclass(frozen=True, eq=False)
class Rollout:
    """One sequence. The token at each of the `positions` has a log-probability, given all the tokens before it."""

    name: str
    ids: torch.Tensor
    positions: torch.Tensor
    logprobs: torch.Tensor
    temperature: float = 1.0

    @classmethod
    def of(cls, name: str, ids: Sequence[int], logprobs: Sequence[float | None], temperature: float = 1.0) -> Self:
        """The `logprobs` are those of the last tokens, with None for a token that has none."""
        known = {n: value for n, value in enumerate(logprobs, len(ids) - len(logprobs)) if value is not None}
        positions, values = (
            torch.tensor([*known], dtype=torch.long),
            torch.tensor([*known.values()], dtype=torch.double),
        )
        return cls(name, torch.tensor(ids), positions, values, temperature or 1.0)


class Rollouts:
    """What a sampler generated, as a trainer holds it. Give it to `parity.check` as the candidate.

    `input_ids` has a row for each prompt with its response. `logprobs` and `mask` stand for its last columns, however
    many they have, and `mask` is 1 for the tokens to judge. `attention_mask` is 0 for padding. The log-probabilities
    are those of the logits divided by `temperature`, which is one number or one for each row.
    """

    def __init__(
        self,
        input_ids: torch.Tensor,
        logprobs: torch.Tensor,
        mask: torch.Tensor | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        temperature: float | Sequence[float] | torch.Tensor = 1.0,
    ) -> None:
        __tracebackhide__ = True
        ids, values = _table("input_ids", input_ids), _table("logprobs", logprobs)
        judged = torch.ones_like(values) if mask is None else _table("mask", mask, like=("logprobs", values))
        real = None if attention_mask is None else _table("attention_mask", attention_mask, like=("input_ids", ids))
        if ids.is_floating_point() or not values.is_floating_point():
            raise InvalidArgument(
                "input_ids must hold whole numbers, and logprobs floating ones. Give them in that order."
            )
        if len(values) != len(ids) or values.shape[1] > ids.shape[1]:
            raise InvalidArgument(
                f"logprobs has the shape {tuple(values.shape)}, so it cannot stand for the last columns of input_ids, "
                f"which has {tuple(ids.shape)}. Give the prompts and the responses together in input_ids."
            )
        temperatures = np.ravel(temperature.tolist() if isinstance(temperature, torch.Tensor) else temperature).tolist()
        if len(temperatures) not in (1, len(ids)) or not all(map(_is_temperature, temperatures)):
            raise InvalidArgument(f"temperature={temperature!r:.60} must be a number from 0 on, or one for each row.")
        self.name = "rollouts"
        self.unmasked_ids = ids if real is None else None
        """The ids, if nothing says where they are padded."""
        self._read: Callable[[], Iterator[Rollout]] = functools.partial(_rows, ids, values, judged, real, temperatures)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The rollouts of a JSON Lines file, which is read a line at a time. docs/logprobs.md has its format."""
        rollouts, file = cls.__new__(cls), Path(path).expanduser()
        rollouts.name, rollouts.unmasked_ids, rollouts._read = file.name, None, functools.partial(_lines, file)
        return rollouts

    def __iter__(self) -> Iterator[Rollout]:
        return self._read()


def is_rollouts_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == SUFFIX and not Path(path).is_dir()


def _is_temperature(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _table(name: str, value: object, like: tuple[str, torch.Tensor] | None = None) -> torch.Tensor:
    __tracebackhide__ = True
    if not (isinstance(value, torch.Tensor) and value.ndim in (1, 2) and value.numel()):
        given = f"one of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
        raise InvalidArgument(f"{name} must be a tensor with a row for each rollout, and not {given}.")
    table: torch.Tensor = torch.atleast_2d(value.detach().cpu())
    if like is not None and (table.shape != like[1].shape or not ((table == 0) | (table == 1)).all()):
        raise InvalidArgument(
            f"{name} must hold only 0 and 1, in the shape of {like[0]}, {tuple(like[1].shape)}. Its own shape is "
            f"{tuple(table.shape)}."
        )
    return table


def _rows(
    ids: torch.Tensor, logprobs: torch.Tensor, mask: torch.Tensor, real: torch.Tensor | None, temperatures: list[float]
) -> Iterator[Rollout]:
    start = ids.shape[1] - logprobs.shape[1]
    for row in range(len(ids)):
        kept = torch.ones_like(ids[row], dtype=torch.bool) if real is None else real[row].bool()
        places = (kept.cumsum(0) - 1)[start:]
        # Nothing comes before the first token, so it has no log-probability.
        judged = mask[row].bool() & kept[start:] & (places > 0)
        temperature = temperatures[row % len(temperatures)] or 1.0
        yield Rollout(f"row {row}", ids[row, kept].long(), places[judged], logprobs[row, judged].double(), temperature)


def _lines(file: Path) -> Iterator[Rollout]:
    require_no_pointer(file)
    number = 0
    try:
        with file.open("rb") as start, file.open(encoding=json.detect_encoding(start.read(4))) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip() and (rollout := _parsed(json.loads(line), f"line {number}")) is not None:
                    yield rollout
    except OSError as error:
        raise InvalidArgument(f"{file} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InvalidArgument(
            f"{file} is not UTF-8. Save it in that encoding, and unpack it if it is packed."
        ) from None
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"In {file}, line {number} is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Write "
            "each rollout as one whole object on a line of its own."
        ) from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"In {file}, line {number} cannot be used: {error}.") from None


def _parsed(entry: Any, name: str) -> Rollout | None:
    """None for a line that only gives the version."""
    if not isinstance(entry, dict):
        raise ValueError(f"it must be one object with {listing(_KEYS)}. Write each rollout on a line of its own")
    if (version := entry.get(VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(f"its format has the version {version!r:.20}, and this pytest-parity reads {VERSION}. Upgrade")
    if entry.keys() == {VERSION_KEY}:
        return None
    for key in _KEYS:
        if not isinstance(entry.get(key), list):
            raise ValueError(f'it needs a list named "{key}". It has {listing([*entry], 8) or "no keys"}')
    prompt, tokens, logprobs = (entry[key] for key in _KEYS)
    if bad := [one for one in (*prompt, *tokens) if type(one) not in (int, float) or not 0 <= one < 2**31 or one % 1]:
        raise ValueError(f"{bad[0]!r:.40} is no token id. Give whole numbers from 0 on, without padding")
    if bad := [one for one in logprobs if type(one) not in (int, float)]:
        raise ValueError(f"{json.dumps(bad[0]):.40} is no log-probability. Give one number for each of token_ids")
    if len(tokens) != len(logprobs):
        raise ValueError(f"it has {len(tokens)} token_ids and {len(logprobs)} logprobs. Give one for each token")
    if not prompt:
        raise ValueError("its prompt_ids are empty. Give all the tokens that the sampler saw before its first one")
    if not _is_temperature(temperature := 1.0 if entry.get("temperature") is None else entry["temperature"]):
        raise ValueError(f"its temperature is {temperature!r:.40}. Give a number from 0 on")
    return Rollout.of(name, [int(one) for one in (*prompt, *tokens)], logprobs, temperature)
