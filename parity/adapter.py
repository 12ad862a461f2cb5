"""What a backend is built from. docs/backends.md shows how."""

from parity.checks.backend import Backend
from parity.checks.inspection import Difference, Inspection
from parity.checks.runtime import Signature
from parity.checks.trial import Trial
from parity.common import margins
from parity.common.arrays import as_tensor
from parity.common.codec import Tagged, decode_tree, encode_tree
from parity.common.errors import InvalidArgument, RunError
from parity.common.keys import Boundary, Key
from parity.common.limits import require_memory
from parity.common.paths import leaves, matches
from parity.common.scratch import ScratchFolder
from parity.common.torch_internals import write_count
from parity.examples.inputs import has_specs
from parity.examples.variations import FLASH_ATTENTION, HALF_CACHE, QUANTIZED_CACHE
from parity.examples.weights import renamed, to_candidate
from parity.hf.texts import TEXT
from parity.hf.tokenizing import AWKWARD_TEXTS, from_first_difference, other_chats, tokenizer_of
from parity.results.coverage import Gap
from parity.results.parts import Comparison, Finding
from parity.results.text import listing, percent
from parity.suite.budgets import CODEBOOKS
from parity.suite.factories import asks_for, call_by_name, require_provided
from parity.trace.devices import unavailable_device
from parity.trace.execution import Execution, wants_gradient
from parity.trace.job import Job
from parity.trace.loading import build_candidate, load_candidate, reference_weights, require_options_for_file
from parity.trace.model import Model
from parity.trace.observation import Observation
from parity.trace.rank_shards import RankShards
from parity.trace.revising import revised, stored_parameters
from parity.trace.shards import Mesh
from parity.trace.stepping import decode, prompts_of
from parity.trace.trace import Trace
from parity.verdict.quantization import divergence
from parity.workers.deadline import deadline, start_seconds
from parity.workers.hosts import Host, hosts_for
from parity.workers.plain import FileFunction
from parity.workers.supervisor import Workers
from parity.workers.warm import Warm

__all__ = [
    "AWKWARD_TEXTS",
    "CODEBOOKS",
    "FLASH_ATTENTION",
    "HALF_CACHE",
    "QUANTIZED_CACHE",
    "TEXT",
    "Backend",
    "Boundary",
    "Comparison",
    "Difference",
    "Execution",
    "FileFunction",
    "Finding",
    "Gap",
    "Host",
    "Inspection",
    "InvalidArgument",
    "Job",
    "Key",
    "Mesh",
    "Model",
    "Observation",
    "RankShards",
    "RunError",
    "ScratchFolder",
    "Signature",
    "Tagged",
    "Trace",
    "Trial",
    "Warm",
    "Workers",
    "as_tensor",
    "asks_for",
    "build_candidate",
    "call_by_name",
    "deadline",
    "decode",
    "decode_tree",
    "divergence",
    "encode_tree",
    "from_first_difference",
    "has_specs",
    "hosts_for",
    "leaves",
    "listing",
    "load_candidate",
    "margins",
    "matches",
    "other_chats",
    "percent",
    "prompts_of",
    "reference_weights",
    "renamed",
    "require_memory",
    "require_options_for_file",
    "require_provided",
    "revised",
    "start_seconds",
    "stored_parameters",
    "to_candidate",
    "tokenizer_of",
    "unavailable_device",
    "wants_gradient",
    "write_count",
]  # fmt: skip
