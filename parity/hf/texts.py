"""Rows of token ids: a fixed text where a model has a tokenizer, and drawn ids otherwise."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from parity.examples.inputs import require_room_for_inputs
from parity.examples.seeds import generator

TEXT = (
    "A cat sat on a mat, and it stayed there until the sun had crossed the kitchen floor and climbed the far wall. "
    "Nobody in the house thought of moving it, least of all the dog, who had tried that once in 2019.\n\n"
    "Floating-point addition is not associative: (0.1 + 0.2) + 0.3 != 0.1 + (0.2 + 0.3), so two correct programs may "
    'disagree. "By how much?" is the only useful question.\n\n'
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Am Abend regnete es über München, et le lendemain il a fait très beau."
)


@dataclass(frozen=True)
class Text:
    vocab: int
    ids: tuple[int, ...] | None = None
    """Those of the fixed text. With None, ids are drawn."""
    first: tuple[int, ...] = ()
    last: tuple[int, ...] = ()
    """The tokens that open and close each row. Heads that classify a whole text read one of them."""
    pad: int | None = None
    reserved: frozenset[int] = frozenset()
    """Ids that must not be drawn, such as the one that stands for an image."""

    @classmethod
    def of(cls, config: Any, tokenizer: Any, is_causal: bool) -> "Text":
        """A causal LM gets any run of tokens. Other models get rows as their tokenizer would frame and pad them."""
        own = config.get_text_config(decoder=True)
        text = cls(int(getattr(own, "vocab_size", 0) or getattr(config, "vocab_size", 0) or 0))
        ids = tokenizer(TEXT, add_special_tokens=is_causal)["input_ids"] if tokenizer else []
        if len(set(ids)) > 2 and max(ids) < text.vocab:
            text = replace(text, ids=tuple(ids))
        if is_causal:
            return text
        fields = {**own.to_dict(), **{name: value for name, value in config.to_dict().items() if value is not None}}
        special = {
            name: value
            for name, value in fields.items()
            if name.endswith(("token_id", "token_index")) and type(value) is int and 0 <= value < text.vocab
        }
        first, last = [], [special[name] for name in ["eos_token_id"] if name in special]
        if text.ids is not None:
            framed = tokenizer(TEXT)["input_ids"]
            start = next(n for n in range(len(framed)) if framed[n : n + 8] == ids[:8])
            first, last = framed[:start], framed[start + len(ids) :]
        return replace(
            text,
            first=tuple(first),
            last=tuple(last),
            pad=special.get("pad_token_id"),
            reserved=frozenset(special.values()),
        )

    def run_of(self, batch: int, seq: int, seed: int, name: str = "input_ids") -> torch.Tensor:
        require_room_for_inputs([(batch, seq)] * 2)
        stream = generator(seed, f"input.{name}")
        if self.ids is not None:
            starts = torch.randint(len(self.ids), (batch, 1), generator=stream)
            return torch.tensor(self.ids)[(starts + torch.arange(seq)) % len(self.ids)]
        allowed = torch.arange(self.vocab)
        allowed = allowed[~torch.isin(allowed, torch.tensor([*self.reserved], dtype=torch.long))]
        return allowed[torch.randint(len(allowed), (batch, seq), generator=stream)]

    def rows(self, batch: int, seq: int, padding: int, seed: int, left: bool) -> dict[str, torch.Tensor]:
        """The last row has so much `padding`. A causal model needs it on the `left`, since it never looks right."""
        ids = self.run_of(batch, seq, seed)
        mask = torch.ones_like(ids)
        for number, row in enumerate(ids):
            length = seq - padding % seq * (number == batch - 1)
            start = (seq - length) * left
            mask[number, :start] = mask[number, start + length :] = 0
            for position, token in [*enumerate(self.first), *enumerate(self.last, length - len(self.last))]:
                if 0 <= position < length:
                    row[start + position] = token
        return {"input_ids": ids if self.pad is None else ids.where(mask.bool(), self.pad), "attention_mask": mask}
