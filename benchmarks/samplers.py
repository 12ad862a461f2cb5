"""A sampler with a cache, as an inference engine has one, in which the usual faults can be planted."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from parity.common.torch_internals import DispatchMode
from parity.reference.products import run_op

Line = dict[str, Any]


class _QuickProducts(DispatchMode):
    """The same arithmetic, without torch's slow loops on a CPU that lacks half precision."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_op(func, args, kwargs or {})


def truncated(logits: torch.Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> torch.Tensor:
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        chances, order = logits.softmax(-1).sort(descending=True)
        is_beyond = chances.cumsum(-1) - chances >= top_p
        logits = logits.masked_fill(is_beyond.scatter(1, order, is_beyond), -torch.inf)
    return logits.masked_fill((logits - logits.amax(-1, True)).exp() < min_p, -torch.inf) if min_p else logits


@torch.no_grad()
def sample(
    model: Any,
    prompts: torch.Tensor,
    count: int,
    seed: int = 0,
    *,
    temperature: float = 1.0,
    seen: Callable[[torch.Tensor], torch.Tensor] = lambda prompts: prompts,
    process: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits,
    quick: bool = True,
) -> list[Line]:
    """The lines of a rollouts file. The model gets the prompts as `seen`, and `process` changes its logits."""
    stream, ids, cache = torch.Generator().manual_seed(seed), seen(prompts), None
    tokens, logprobs = [], []
    for _ in range(count):
        with _QuickProducts() if quick else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        every, cache = process(output.logits[:, -1].float() / temperature).log_softmax(-1), output.past_key_values
        ids = torch.multinomial(every.exp(), 1, generator=stream)
        tokens.append(ids)
        logprobs.append(every.gather(1, ids))
    rows: Sequence[Any] = [table.tolist() for table in (prompts, torch.cat(tokens, 1), torch.cat(logprobs, 1))]
    return [
        {"prompt_ids": prompt, "token_ids": own, "logprobs": values, "temperature": temperature}
        for prompt, own, values in zip(*rows, strict=True)
    ]


def faults(position: int) -> dict[str, tuple[str, Callable[[Any, torch.Tensor, int], list[Line]]]]:
    """Each fault's kind of finding, and a `sample` that has it. That may change the model which it is given."""

    def shifted(model: Any, prompts: torch.Tensor, count: int) -> list[Line]:
        lines = sample(model, prompts, count + 1)
        return [line | {"token_ids": line["token_ids"][:-1], "logprobs": line["logprobs"][1:]} for line in lines]

    def raw(model: Any, prompts: torch.Tensor, count: int) -> list[Line]:
        return [line | {"temperature": 0.7} for line in sample(model, prompts, count)]

    def with_window(model: Any, prompts: torch.Tensor, count: int) -> list[Line]:
        def forget(_: Any, args: Any, kwargs: Any) -> Any:
            length = args[0].shape[1] + (cache.get_seq_length() if (cache := kwargs["past_key_values"]) else 0)
            mask = (torch.arange(length) >= (position // 2 if length >= position else 0)).expand(len(prompts), -1)
            return args, kwargs | {"attention_mask": mask.long()}

        model.register_forward_pre_hook(forget, with_kwargs=True)
        return sample(model, prompts, count)

    def with_other_mlp(model: Any, prompts: torch.Tensor, count: int) -> list[Line]:
        mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
        mlps[len(mlps) * 2 // 5].register_forward_hook(lambda module, args, output: 1.3 * output)
        return sample(model, prompts, count)

    return {
        "a temperature 3% off": ("temperature", partial(sample, process=lambda logits: logits / 1.03)),
        "reported before the temperature": ("temperature", raw),
        "after top-k": ("truncation", partial(sample, process=partial(truncated, top_k=50))),
        "after top-p": ("truncation", partial(sample, process=partial(truncated, top_p=0.9))),
        "a shift by one": ("shift", shifted),
        "a lost first token": ("first_token", partial(sample, seen=lambda ids: ids[:, 1:])),
        "a doubled first token": ("first_token", partial(sample, seen=lambda ids: torch.cat([ids[:, :1], ids], 1))),
        "a cache that forgets": ("position", with_window),
        "one MLP 30% off": ("weights", with_other_mlp),
    }
