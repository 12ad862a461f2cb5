"""The checks. Each looks at a trial and says what must match what."""

from parity.comparisons.checks.common import Check
from parity.comparisons.checks.passes import Backward, Forward
from parity.comparisons.checks.sequences import Decode, Generate
from parity.comparisons.checks.sharding import Replicas, RoundTrip

CHECKS: dict[str, Check] = {
    "forward": Forward(),
    "backward": Backward(),
    "replicas": Replicas(),
    "round_trip": RoundTrip(),
    "decode": Decode(),
    "generate": Generate(),
}
