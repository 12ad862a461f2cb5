"""Parameters that a function reaches by a way that inspecting it missed. Only its autograd graph shows them."""

import contextlib
import zlib
from collections.abc import Iterable

import torch

from parity.suite.case import StateDict


def unregistered_parameters(outputs: Iterable[torch.Tensor], known: StateDict, undo: contextlib.ExitStack) -> StateDict:
    """Each is named after its values, so that both sides name it alike. `undo` gives it back its gradient."""
    ids = {id(parameter) for parameter in known.values()}
    found: StateDict = {}
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if type(leaf) is torch.nn.Parameter and id(leaf) not in ids:
                digest = zlib.crc32(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                name = f"captured parameter {tuple(leaf.shape)} {digest:08x}"
                found[name + "'" * sum(other.startswith(name) for other in found)] = leaf
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
    return found
