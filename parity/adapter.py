"""What a backend is built from. docs/backends.md shows how."""

from parity.arrays import as_tensor
from parity.codec import Tagged, decode_tree, encode_tree
from parity.errors import InvalidArgument, RunError
from parity.examples.weights import renamed, to_candidate
from parity.execution.devices import unavailable_device
from parity.execution.execution import Execution, wants_gradient
from parity.execution.job import Job
from parity.execution.loading import build_candidate, load_candidate, reference_weights, require_options_for_file
from parity.execution.observation import Observation
from parity.execution.rank_shards import RankShards
from parity.execution.shards import Mesh
from parity.execution.stepping import decode, prompts_of
from parity.execution.tracing import Boundary
from parity.limits import require_memory
from parity.paths import leaves, matches
from parity.results.coverage import Gap
from parity.results.model import Comparison, Finding
from parity.running.backend import Backend, Signature
from parity.running.trial import Trial
from parity.scratch import ScratchFolder
from parity.suite.factories import asks_for, call_by_name, require_provided
from parity.torch_internals import write_count
from parity.workers.deadline import deadline, start_seconds
from parity.workers.hosts import Host, hosts_for
from parity.workers.plain import FileFunction
from parity.workers.supervisor import Workers
from parity.workers.warm import Warm

Portion = RankShards  # Its name in the first release.

__all__ = [
    "Backend", "Boundary", "Comparison", "Execution", "FileFunction", "Finding", "Gap", "Host", "InvalidArgument",
    "Job", "Mesh", "Observation", "Portion", "RankShards", "RunError", "ScratchFolder", "Signature", "Tagged", "Trial",
    "Warm", "Workers", "as_tensor", "asks_for", "build_candidate", "call_by_name", "deadline", "decode", "decode_tree",
    "encode_tree", "hosts_for", "leaves", "load_candidate", "matches", "prompts_of", "reference_weights", "renamed",
    "require_memory", "require_options_for_file", "require_provided", "start_seconds", "to_candidate",
    "unavailable_device", "wants_gradient", "write_count",
]  # fmt: skip
