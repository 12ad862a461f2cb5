"""What a backend is built from. docs/backends.md shows how."""

from parity.errors import InvalidArgument, RunError
from parity.observations.execution import Execution
from parity.observations.job import Job
from parity.observations.loading import load_candidate
from parity.observations.observation import Observation
from parity.observations.pieces import Mesh
from parity.observations.portion import Portion
from parity.observations.stepping import decode, prompts_of
from parity.paths import matches
from parity.results.model import Comparison, Finding
from parity.running.backend import Backend, unavailable_device
from parity.running.trial import Trial
from parity.suite.factories import asks_for, call_by_name, require_provided
from parity.workers.hosts import Host, hosts_for
from parity.workers.plain import FileFunction
from parity.workers.supervisor import Workers
from parity.workers.warm import Warm

__all__ = [
    "Backend", "Comparison", "Execution", "FileFunction", "Finding", "Host", "InvalidArgument", "Job", "Mesh",
    "Observation", "Portion", "RunError", "Trial", "Warm", "Workers", "asks_for", "call_by_name", "decode", "hosts_for",
    "load_candidate", "matches", "prompts_of", "require_provided", "unavailable_device",
]  # fmt: skip
