"""Runs a language model on rollouts twice: widely enough to be the truth, and as a sampler would round it."""

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from parity.common import margins
from parity.common.errors import InvalidArgument, as_run_error
from parity.common.torch_internals import DispatchMode, uncompiled
from parity.examples.inputs import rounded
from parity.logprobs.rollouts import Rollout
from parity.reference.products import run_op
from parity.reference.rounding import RoundingSample
from parity.suite.budgets import Noise
from parity.trace.library_settings import full_precision
from parity.trace.model import Model, is_plain, under_first_names

_MOST_LOGITS, _USUAL_VOCABULARY = 2**24, 2**17
Kind = Literal["exact", "rounded", "tipped"]
"""A tipped run is a rounded one that takes the other expert wherever rounding could tip a router's choice."""
_KNOWN_NOISE = ("weights", "group_size", "activations", "per_token")


class Runs:
    """`model` is lent other weights for the length of each call, and is otherwise left as it is."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, noise: Noise) -> None:
        if others := [
            f.name for f in dataclasses.fields(noise) if getattr(noise, f.name) and f.name not in _KNOWN_NOISE
        ]:
            raise InvalidArgument(
                f"A sampler's noise cannot be declared with {others[0]}. Give the dtype that it computes in, and for "
                f"a quantized one some of {', '.join(_KNOWN_NOISE)}."
            )
        self._parts, self.dtype, self.noise = Model(uncompiled(model)), dtype, noise
        self._weights = [w for w in under_first_names(self._parts.parameters).values() if w.is_floating_point()]
        if not (self._weights and all(map(is_plain, self._weights))):
            raise InvalidArgument(
                "The model's weights are sharded, offloaded or absent, so it cannot be run in another dtype. Give one "
                "that holds them whole, such as a copy with the full state dict."
            )
        self.device = self._weights[0].device
        self._sample, self._ops, self._has_routers = RoundingSample(0, noise), _Ops(), False
        wide = torch.float32 if dtype.itemsize == 2 else torch.float64
        self._exact = [weight.detach().to(wide) for weight in self._weights]
        self._rounded = [self._stored(weight.detach()) for weight in self._weights]
        self.model = self._parts.modules[""]
        config: Any = getattr(self.model, "config", None)
        config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
        self.vocabulary: int = getattr(config, "vocab_size", None) or 2**31
        has_table = not getattr(config, "rope_parameters", None)
        self.most_positions: int = (has_table and getattr(config, "max_position_embeddings", None)) or 2**31
        self._head = getattr(self.model, "get_output_embeddings", lambda: None)()
        has_cache = "use_cache" in inspect.signature(self.model.forward).parameters or self._head is not None
        self._options = {"use_cache": False} if has_cache else {}

    def _stored(self, weight: torch.Tensor) -> torch.Tensor:
        is_quantized = self.noise.weights and weight.ndim > 1
        return rounded(self._sample.quantize(weight.float()) if is_quantized else weight, self.dtype)

    def all_logits(self, rollouts: Sequence[Rollout]) -> Iterator[tuple[torch.Tensor, ...]]:
        """The exact, the rounded and the tipped logits for each judged token in turn, some rows at a time."""
        tipped = self.logits(rollouts, "tipped")
        for exact, rounded_ in zip(self.logits(rollouts), self.logits(rollouts, "rounded"), strict=True):
            self._has_routers |= bool(self._ops.choices)
            yield exact, rounded_, next(tipped) if self._has_routers else rounded_

    def logits(self, rollouts: Sequence[Rollout], kind: Kind = "exact") -> Iterator[torch.Tensor]:
        """All the logits of a long rollout would not fit in memory, so the model's head is fed a piece at a time."""
        # Padding on the right needs no mask, since no token of a causal model looks at it.
        ids = nn.utils.rnn.pad_sequence([r.ids[: r.positions[-1]] for r in rollouts], batch_first=True)
        rows = torch.cat([number * ids.shape[1] + r.positions - 1 for number, r in enumerate(rollouts)])
        pieces = rows.split(max(_MOST_LOGITS // getattr(self._head, "out_features", _USUAL_VOCABULARY), 64))
        hidden: list[torch.Tensor] = []
        logits = None
        for piece in pieces:

            def feed(_: nn.Module, args: tuple[Any, ...], piece: torch.Tensor = piece) -> tuple[Any, ...]:
                hidden[:] = hidden or [args[0].flatten(0, -2)]
                return hidden[0][None, piece], *args[1:]

            if hidden or logits is None:
                with self._head.register_forward_pre_hook(feed) if self._head else contextlib.nullcontext():
                    logits = self._call(ids[:1, :1] if hidden else ids, kind)
            yield logits[0] if hidden else logits.flatten(0, 1)[piece]

    def _call(self, ids: torch.Tensor, kind: Kind) -> torch.Tensor:
        is_rounded = kind != "exact"
        with contextlib.ExitStack() as undo:
            for weight, values in zip(self._weights, self._rounded if is_rounded else self._exact, strict=True):
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = values
            for module in self._parts.modules.values():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
                if is_rounded and self.noise.activations and any(w.ndim > 1 for w in module.parameters(False)):
                    undo.enter_context(module.register_forward_pre_hook(self._quantize_input))
            self._ops.begin(kind)
            try:
                with torch.no_grad(), torch.autocast(self.device.type, enabled=False), full_precision(), self._ops:
                    output = self.model(ids.to(self.device), **self._options)
            except BaseException as error:
                raise as_run_error(error, "The reference", of_reference=True) from None
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        logits = logits[0] if isinstance(logits, tuple) else logits
        if not (isinstance(logits, torch.Tensor) and logits.ndim == 3):
            raise InvalidArgument(
                "The model must take token ids and return logits of the shape (batch, seq, vocabulary), as a causal "
                "language model with its head does."
            )
        return logits

    def _quantize_input(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (args and isinstance(values := args[0], torch.Tensor) and values.is_floating_point()):
            return None
        size = self.noise.group_size
        groups = values.reshape(-1, size) if size and not values.shape[-1] % size else values
        return self._sample.quantize_activations(groups.float()).to(values).view(values.shape), *args[1:]


class _Ops(DispatchMode):
    """Records the routers' choices in an exact run, and turns their near-ties round in a tipped one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.choices = collections.deque[tuple[torch.Tensor, torch.Tensor]]()
        self._kind: Kind = "exact"

    def begin(self, kind: Kind) -> None:
        self._kind = kind
        if kind == "exact":
            self.choices.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = run_op(func, args, kwargs or {})
        except RuntimeError:
            # Some kernels, such as that of grouped experts, have no float64.
            if not any(is_wide := [getattr(arg, "dtype", None) == torch.float64 for arg in args]):
                raise
            result = func(
                *(a.float() if wide else a for a, wide in zip(args, is_wide, strict=True)), **(kwargs or {})
            ).double()
        if func is not torch.ops.aten.topk.default or (*args, -1)[2] not in (-1, args[0].ndim - 1):
            return result
        scores = args[0]
        if self._kind == "exact" and scores.is_floating_point():
            self.choices.append((scores.clone(), result[1].clone()))
        elif (
            self._kind == "tipped"
            and self.choices
            and self.choices[0][0].shape == scores.shape
            and scores.is_floating_point()
        ):
            truth, chosen = self.choices.popleft()
            errors = (scores - truth).gather(-1, chosen).nan_to_num(0.0).abs().amax(-1, keepdim=True)
            reach = margins.ROUTER_REACH * errors.median()
            indices = func(truth.scatter_add(-1, chosen, -reach.expand(chosen.shape)), *args[1:], **(kwargs or {}))[1]
            return scores.gather(-1, indices), indices
        return result
