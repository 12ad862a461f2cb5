"""The backend. It imports the package gguf only when it runs, so that it can say how to install it."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import parity
from parity.adapter import (
    FLASH_ATTENTION,
    HALF_CACHE,
    QUANTIZED_CACHE,
    Backend,
    Difference,
    Gap,
    Inspection,
    InvalidArgument,
    Job,
    Model,
    Observation,
    RunError,
    Signature,
    build_candidate,
    require_options_for_file,
    revised,
    stored_parameters,
    tokenizer_of,
)
from parity_gguf.build import Absent, Build
from parity_gguf.running import FULL_SCHEDULE, LARGE_BATCH, run, schedule

if TYPE_CHECKING:
    from parity_gguf.files import File
    from parity_gguf.nodes import Nodes
    from parity_gguf.pairing import Source

_ARITHMETIC = "llama.cpp's arithmetic"
_NARROW_WINDOW = 16


class LlamaCpp(Backend):
    """Checks a GGUF file against the transformers model that it was converted from, and runs it on llama.cpp.

    `llama_cpp` is the folder that has that program's bin/, lib/ and include/. By default it is found through PATH.
    """

    name = "gguf"
    checks, dtypes, varies = ("forward",), (torch.float32,), ("engine",)
    variations = ((), (HALF_CACHE,), (HALF_CACHE, FLASH_ATTENTION), (QUANTIZED_CACHE, FLASH_ATTENTION))
    fewest_tokens = FULL_SCHEDULE
    runs_modules = False
    builds_once = inspects = shows_layers = True

    _file: File
    _sources: Sequence[Source]
    _reference: Model
    """It computes with the file's dequantized weights."""

    def __init__(self, llama_cpp: str | os.PathLike[str] | None = None) -> None:
        self._prefix = None if llama_cpp is None else Path(llama_cpp)
        self._build: Build | None = None
        self._held = contextlib.ExitStack()
        self._runs: dict[Hashable, Nodes] = {}
        """The latest run, or all of them if the reference is streamed, since each stage asks for each."""
        self._is_streamed = False
        self._facts: dict[str, Any] = {}
        self._longest = 0
        self._window: tuple[object, ...] = ()

    def unavailable(self) -> str | None:
        if lacking := [name for name in ("gguf", "transformers") if not importlib.util.find_spec(name)]:
            return f"{lacking[0]} is not installed. Install it: pip install 'pytest-parity[gguf]'"
        return None

    def details(self) -> dict[str, Any]:
        return {"device": "cpu", **self._facts}

    def signature(self, file: Path) -> Signature:
        return Signature({"input_ids": (1, None)}, {"logits": (1, None, None)})

    def inspect(self, job: Job) -> Inspection:
        from parity_gguf.cost import cost_of_format, original_run
        from parity_gguf.files import File
        from parity_gguf.pairing import Pairing, dequantized
        from parity_gguf.settings import setting_differences
        from parity_gguf.weights import vocabulary_differences, weight_differences

        absent = self._find_llama_cpp()
        require_options_for_file(job, "a GGUF file")
        if not isinstance(path := build_candidate(job), str | os.PathLike):
            raise InvalidArgument(f"The candidate is a {type(path).__name__}. It must be the path of a .gguf file.")
        self._file = file = File(Path(path).expanduser())
        # A copy of the case would have the reference loaded once more, to find out what may be redrawn.
        case = job.case if job.case.redraw is False else replace(job.case, redraw=False)
        original = super().load_reference(replace(job, case=case))
        model: Any = original.modules.get("")
        if not (hasattr(model, "config") and hasattr(model, "can_generate") and model.can_generate()):
            raise InvalidArgument("The reference of a GGUF file must be a causal language model of transformers.")
        pairing = Pairing(file, model, stored_parameters(original))
        self._sources = pairing.sources
        tokenizer, of_tokens = self._inspect_tokens(model, job.timeout)
        found = [*setting_differences(file, model), *weight_differences(pairing), *of_tokens]
        found += vocabulary_differences(file, pairing, tokenizer)
        counts = Counter(tensor.kind.name for tensor in file.tensors.values())
        self._facts |= {"architecture": file.architecture, "tensor_types": dict(counts.most_common())}
        notes = [f"The file's tensors: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}."]
        checks = ["settings", *(["tokenizer"] if tokenizer else []), "weights"]
        if any(_is_grave(one) and not job.case.ignores(one.subject) for one in found):
            found.append(Gap.unavailable(_ARITHMETIC, absent or "that takes a file which is known to be right"))
            return Inspection(checks=checks, found=found, notes=notes, can_run=False)
        ids, logits = original_run(original, tokenizer, job.seed)
        stored = revised(original, partial(dequantized, pairing.sources), torch.float32)
        self._reference = self._held.enter_context(stored)
        self._is_streamed = self._reference is original
        cost = cost_of_format(self._reference, pairing, ids, logits)
        if absent:
            why = "its rows are reordered, and only llama.cpp can show whether that is right"
            found += [Gap.undecided(name, why, "Install that.") for name in pairing.reordered]
            found.append(Gap.unavailable(_ARITHMETIC, absent))
        else:
            if not self._is_streamed:
                _compute_plainly(self._reference.modules[""])
            notes += self._narrow_the_window(job)
        return Inspection(checks=checks, found=found, notes=notes, cost=cost, can_run=not absent)

    def _narrow_the_window(self, job: Job) -> list[str]:
        """The file does not say which layers llama.cpp gives a window, and no short input would reach a real one."""
        model: Any = self._reference.modules[""]
        config, key = model.config.get_text_config(decoder=True), "attention.sliding_window"
        window = getattr(config, "sliding_window", None) or 0
        is_reached = _NARROW_WINDOW < window < getattr(config, "max_position_embeddings", math.inf)
        if not is_reached or window != self._file.setting(key) or job.case.ignores("config.sliding_window"):
            return []
        self._held.callback(setattr, config, "sliding_window", window)
        config.sliding_window, self._window = _NARROW_WINDOW, (f"{self._file.architecture}.{key}", _NARROW_WINDOW)
        return [f"Both sides ran with a window of {_NARROW_WINDOW} in place of {window}, to show which layers have it."]

    def _find_llama_cpp(self) -> str | None:
        """Why there is none. One that the user has named must be there."""
        try:
            self._build = self._build or (Build(self._prefix) if self._prefix else Build.on_path())
        except Absent as error:
            if self._prefix:
                raise InvalidArgument(f"llama.cpp cannot be run, since {error}.") from None
            return str(error)
        self._facts["llama_cpp"] = str(self._build.prefix)
        return None

    def _inspect_tokens(self, model: Any, timeout: float) -> tuple[Any, list[Difference | Gap]]:
        from parity_gguf.tokens import token_differences

        if not {"tokenizer.ggml.tokens", "tokenizer.ggml.model"} <= self._file.metadata.keys():
            return None, [Gap.unavailable("tokenizer", "the file has none")]
        if (tokenizer := tokenizer_of(model)) is None:
            return None, [Gap.unavailable("tokenizer", "the reference was not loaded from a checkpoint that has one")]
        return tokenizer, list(token_differences(self._file, model, tokenizer, self._build, timeout))

    def load_reference(self, job: Job) -> Model:
        return self._reference

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        return self.load_candidate(job).noise(modules)

    def load_candidate(self, job: Job) -> Nodes:
        """The reference needs to know how llama.cpp rounds, so that has run by the time that `run` is called."""
        from parity_gguf.nodes import Nodes

        ids, model = _token_ids(job), self._reference.modules[""]
        if (key := (str(ids.tolist()), job.variation)) not in self._runs:
            assert self._build is not None
            if not self._is_streamed:
                self._runs.clear()
            self._require_cache(job)
            if int(ids.min()) < 0 or int(ids.max()) >= self._file.tensors["token_embd.weight"].row_count:
                raise RunError("Some token ids are not in the file's vocabulary. Give ids that its tokenizer gives.")
            done = run(self._build, self._file.path, ids, job.variation, self._window, job.timeout)
            self._runs[key] = Nodes(done, self._sources, model, job.variation)
            self._longest = max(self._longest, ids.shape[1])
            self._facts |= {"device": ", ".join(done.devices) or "cpu", "batches": schedule(self._longest)}
        return self._runs[key]

    def _require_cache(self, job: Job) -> None:
        usual = self._file.setting("embedding_length") // int(
            torch.tensor(self._file.setting("attention.head_count")).max()
        )
        sizes = [self._file.setting(f"attention.{part}_length", usual) for part in ("key", "value")]
        if QUANTIZED_CACHE in job.variation and any(size % 32 for size in sizes):
            raise RunError(f"heads of {sizes[0]} channels fill no blocks of 32", shrinkable=True, refuses="input")

    def run(self, candidate: Nodes, job: Job) -> list[Observation]:
        config: Any = self._reference.modules[""].config
        return [candidate.observation(job.hooked, config.get_text_config(decoder=True).vocab_size)]

    def gaps(self) -> Iterator[Gap]:
        sizes = schedule(self._longest) if self._longest else [LARGE_BATCH, 1]
        if max(sizes) < LARGE_BATCH:
            why = f"the longest input has {self._longest} tokens, and {FULL_SCHEDULE} reach all kernels"
            yield Gap.unavailable(f"batches of {LARGE_BATCH} tokens or more", why)

    def locate(self, value: str | None, before: Sequence[str]) -> str | None:
        module = (value or "").removesuffix(" by heads")
        names = next((nodes.names.get(module) for nodes in self._runs.values()), None) or {}
        sides = [f"its {side} is the node {name}" for side, name in names.items()]
        return f"Of {module} in llama.cpp's graph, {' and '.join(sides)}." if sides else None

    def finish(self) -> None:
        self._held.close()
        self._runs, self._facts, self._longest, self._window = {}, {}, 0, ()
        for name in ("_file", "_sources", "_reference"):
            vars(self).pop(name, None)


def _is_grave(found: Difference | Gap) -> bool:
    return found.fault if isinstance(found, Difference) else found.kind == "undecided"


def _compute_plainly(model: Any) -> None:
    """Eager attention has every option of a config, such as a soft cap. The file returns no cache to compare."""
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.config.use_cache = False
    # A model that was made in half precision has rounded its constants too, such as the rotary frequencies.
    if narrow := [name for name, buffer in model.named_buffers() if buffer.dtype in (torch.float16, torch.bfloat16)]:
        with importlib.import_module("accelerate").init_empty_weights():
            fresh = type(model)(model.config)
        for name in narrow:
            source = model if name in model.state_dict() else fresh
            model.get_buffer(name).data = source.get_buffer(name).to(model.device, torch.float32)


def _token_ids(job: Job) -> torch.Tensor:
    given = dict(zip(("input_ids", "attention_mask"), job.inputs.args, strict=False)) | job.inputs.kwargs
    ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
    if not (isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.numel() and not ids.is_floating_point()):
        raise RunError("llama.cpp takes token ids. Give input_ids, as integers of the shape (rows, tokens).")
    if mask is not None and not mask.all():
        raise RunError("llama.cpp takes no padding. Give rows of one length, or check each row by itself.")
    if others := [name for name, value in given.items() if isinstance(value, torch.Tensor)]:
        raise RunError(f"llama.cpp takes only token ids. Leave {others[0]} out.")
    return ids.cpu()
