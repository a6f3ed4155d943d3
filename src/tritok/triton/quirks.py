"""What is wrong with, or peculiar to, releases of Triton, and so what tritok works around. Standard library only.

Each workaround asks its row here whether the running release needs it. `docs/operations.md` says what users see.
"""

import re
from dataclasses import dataclass

# Triton's own version, such as (2, 51), and not its image's tag.
Version = tuple[int, int]

# The Triton in the nvidia-pytriton wheel that tritok pins.
WHEEL_VERSION: Version = (2, 51)


@dataclass(frozen=True)
class Quirk:
    # The first release without it. None where no release is known to be free of it.
    fixed_in: Version | None

    def affects(self, version: Version | None) -> bool:
        """A release that is not known is taken to be affected."""
        return self.fixed_in is None or version is None or version < self.fixed_in


# Under numpy 2, the Python stub silently misreads tensors. `serve` refuses the pair.
MISREADS_NUMPY_2 = Quirk(fixed_in=(2, 52))

# A gRPC cancellation that meets a response can crash the server. So a call is cancelled only in a pause between
# responses. On every release, a stream that may be cancelled carries only one request, and a unary call is never
# cancelled, since that would not reach a running engine anyway.
CRASHES_ON_CANCEL = Quirk(fixed_in=(2, 56))
# For a model that is in mid-reply: the silence that counts as a pause, and the longest wait for one.
PAUSE_SECONDS, MOST_SECONDS_FOR_A_PAUSE = 0.004, 0.25
# How long a model that is about to end by itself is given to do so.
ENDING_SECONDS = 0.1

# A `/generate` body is parsed on the stack, and with the usual 8 MiB a body of 7 MB ends the server. `serve` raises
# the limit.
PARSES_ON_THE_STACK = Quirk(fixed_in=None)
STACK_BYTES = 1 << 30

# A request is closed before its last response is copied to shared memory. If that copy fails, no error can follow,
# and the client waits for ever. So a response that might not fit is copied beforehand.
LOSES_A_LAST_RESPONSE = Quirk(fixed_in=None)

# Tensors reach a Python model through a file in /dev/shm, which Triton makes readable to every account.
SHARES_ITS_MEMORY = Quirk(fixed_in=None)

# When the process of a Python model dies, its requests hang. `serve` watches those processes, and posts the cause as a
# notice. `ensemble` and the gateway then fail their requests with it.
LETS_REQUESTS_HANG = Quirk(fixed_in=None)

# If a request reaches a Python model whose process is paused for a second, Triton frees the request's memory, and the
# process crashes when it goes on. So nothing is sent to a paused engine.
GIVES_UP_ON_A_PAUSE = Quirk(fixed_in=None)

# While a model is loaded again, its old and new processes share each metric. Deleting the old one's frees both, and
# the next update corrupts the server's heap. So a metric is never deleted.
FREES_SHARED_METRICS = Quirk(fixed_in=None)

# A call that updates a metric holds Python's lock while it waits for Triton. If Triton dies meanwhile, no thread of the
# model runs again, and its process stays for ever. So a timer that needs no lock ends it after this long.
HANGS_IN_A_METRIC = Quirk(fixed_in=None)
METRIC_SECONDS = 15

# An error on a gRPC stream has no code, so Triton's own errors can be told only by how they start.
_NOT_READY = (
    "Request for unknown model",
    "Server is stopping",
    "Server not ready",
    "GRPC server is shutting down",
    "Exceeds maximum queue size",
)
# These have the code of a bad request, but mean that tritok's tensors do not fit the model's config.
_MISMATCHES = ("unexpected inference", "inference input", "unexpected shape", "Failed to increase the shared")
_ERROR_PREFIX = re.compile(r"^(in ensemble '[^']*', )?(\[request id: [^\]]*\] )?")


def parse_version(text: str) -> Version | None:
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        return None
    return int(match[1]), int(match[2])


def bare_error(text: str) -> str:
    """An error without what Triton puts before it, and without the Python stack that it puts after."""
    return _ERROR_PREFIX.sub("", text).partition("\n\nAt:")[0]


def means_not_ready(error: str) -> bool:
    return error.startswith(_NOT_READY)


def means_mismatch(error: str) -> bool:
    return error.startswith(_MISMATCHES)
