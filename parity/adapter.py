"""What a backend is built from. docs/backends.md shows how."""

from parity.checks.backend import Backend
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
from parity.examples.weights import renamed, to_candidate
from parity.results.coverage import Gap
from parity.results.parts import Comparison, Finding
from parity.suite.budgets import CODEBOOKS
from parity.suite.factories import asks_for, call_by_name, require_provided
from parity.trace.devices import unavailable_device
from parity.trace.execution import Execution, wants_gradient
from parity.trace.job import Job
from parity.trace.loading import build_candidate, load_candidate, reference_weights, require_options_for_file
from parity.trace.observation import Observation
from parity.trace.rank_shards import RankShards
from parity.trace.shards import Mesh
from parity.trace.stepping import decode, prompts_of
from parity.trace.trace import Trace
from parity.workers.deadline import deadline, start_seconds
from parity.workers.hosts import Host, hosts_for
from parity.workers.plain import FileFunction
from parity.workers.supervisor import Workers
from parity.workers.warm import Warm

__all__ = [
    "CODEBOOKS",
    "Backend",
    "Boundary",
    "Comparison",
    "Execution",
    "FileFunction",
    "Finding",
    "Gap",
    "Host",
    "InvalidArgument",
    "Job",
    "Key",
    "Mesh",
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
    "encode_tree",
    "has_specs",
    "hosts_for",
    "leaves",
    "load_candidate",
    "margins",
    "matches",
    "prompts_of",
    "reference_weights",
    "renamed",
    "require_memory",
    "require_options_for_file",
    "require_provided",
    "start_seconds",
    "to_candidate",
    "unavailable_device",
    "wants_gradient",
    "write_count",
]  # fmt: skip
