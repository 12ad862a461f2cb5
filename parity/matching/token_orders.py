"""The ways in which the rows that a candidate routed can stand for the reference's tokens.

A candidate may split its tokens over ranks, route them in chunks, drop their padding or add some of its own, and it
does not say which. So every reading that the sizes allow is tried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

Layer = list[Sequence[torch.Tensor]]
"""The routes that one router recorded, as a list of chunks for each rank."""


def layerings(by_rank: Sequence[Sequence[torch.Tensor]]) -> Iterator[list[Layer]]:
    """Yield each grouping of records into layers: one per layer, each layer in chunks, or the model in chunks."""
    most = max(map(len, by_rank))
    yield [[records[call : call + 1] for records in by_rank] for call in range(most)]
    for count in range(most - 1, 0, -1):
        if not any(len(records) % count for records in by_rank):
            yield [[r[n * len(r) // count : (n + 1) * len(r) // count] for r in by_rank] for n in range(count)]
            if count > 1:
                yield [[records[n::count] for records in by_rank] for n in range(count)]


@dataclass
class Tokens:
    """The reference's `count` tokens. `grids` are the inputs' (batch, seq), and `masks` their padding masks."""

    count: int
    grids: Sequence[tuple[int, ...]]
    masks: Sequence[torch.Tensor]

    @property
    def real(self) -> torch.Tensor:
        """False at padding."""
        flat = (mask.flatten() for mask in self.masks if mask.numel() == self.count)
        return next(flat, torch.ones(self.count, dtype=torch.bool))

    def readings(self, records: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, bool]]:
        """Yield each way to give every token a row of `records` (-1 if it has none), and whether all rows were used."""
        chunks = [record.flatten(0, -2) for record in records]
        joined, count = torch.cat(chunks), self.count
        rows, width = joined.shape
        for batch, seq in self.grids:
            # Several orders fit when tokens are nearly equal, so a record that has kept its batch axis decides.
            if batch > 1 and batch * seq == count <= rows and all(r.ndim == 3 and len(r) == batch for r in records):
                yield torch.cat(list(records), 1)[:, :seq].flatten(0, 1), rows == count
                if any(record.shape[1] != batch for record in records):
                    return
        if rows >= count:
            yield joined[:count], rows == count
        for mask in self.masks:
            kept = int(mask.sum())
            if mask.numel() == count and rows >= kept:
                yield joined.new_full((count, width), -1).index_put((mask.flatten(),), joined[:kept]), rows == kept
            if (kept, mask.numel()) == (count, rows):
                yield joined[mask.flatten()], True
        for batch, seq in self.grids:
            if batch > 1 and batch * seq == count <= rows and not any(len(chunk) % batch for chunk in chunks):
                along_seq = torch.cat([chunk.reshape(batch, len(chunk) // batch, width) for chunk in chunks], 1)
                seq_first = joined.view(-1, batch, width).transpose(0, 1)
                for grid in (along_seq, seq_first):
                    yield grid[:, :seq].flatten(0, 1), rows == count
        if len(chunks) > 1 and rows > count:
            shares = torch.arange(count).tensor_split(len(chunks))
            unpadded = torch.cat([chunk[: len(share)] for chunk, share in zip(chunks, shares, strict=True)])
            if len(unpadded) == count:
                yield unpadded, False
