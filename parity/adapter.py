"""What a backend is built from. docs/backends.md shows how."""

from parity.codec import Tagged, decode_tree, encode_tree
from parity.errors import InvalidArgument, RunError
from parity.execution.devices import unavailable_device
from parity.execution.execution import Execution
from parity.execution.job import Job
from parity.execution.loading import load_candidate
from parity.execution.observation import Observation
from parity.execution.rank_shards import RankShards
from parity.execution.shards import Mesh
from parity.execution.stepping import decode, prompts_of
from parity.paths import matches
from parity.results.model import Comparison, Finding
from parity.running.backend import Backend
from parity.running.trial import Trial
from parity.suite.factories import asks_for, call_by_name, require_provided
from parity.torch_internals import write_count
from parity.workers.deadline import start_seconds
from parity.workers.hosts import Host, hosts_for
from parity.workers.plain import FileFunction
from parity.workers.supervisor import Workers
from parity.workers.warm import Warm

Portion = RankShards  # Its name in the first release.

__all__ = [
    "Backend", "Comparison", "Execution", "FileFunction", "Finding", "Host", "InvalidArgument", "Job", "Mesh",
    "Observation", "Portion", "RankShards", "RunError", "Tagged", "Trial", "Warm", "Workers", "asks_for",
    "call_by_name", "decode", "decode_tree", "encode_tree", "hosts_for", "load_candidate", "matches", "prompts_of",
    "require_provided", "start_seconds", "unavailable_device", "write_count",
]  # fmt: skip
