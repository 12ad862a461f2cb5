"""JSON requests to one address. `http.client` knows neither proxies nor redirects, so none can go anywhere else."""

import contextlib
import http.client
import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from parity.common.errors import InvalidArgument

KEY_VARIABLE = "PARITY_API_KEY"
_MOST_BYTES = 2**28
_ADVICE = {
    401: f"Put its API key in the environment variable {KEY_VARIABLE}.",
    403: f"Put an API key that may generate in the environment variable {KEY_VARIABLE}.",
    404: "Give the address without the path of an endpoint, as in http://127.0.0.1:8080.",
    429: "That is a rate limit. Wait, or ask for less with --tokens.",
    503: "Wait until it has loaded its model.",
}


def is_address(candidate: object) -> bool:
    return isinstance(candidate, str) and candidate.lower().startswith(("http://", "https://"))


class Connection:
    def __init__(self, address: str, timeout: float = 120.0) -> None:
        try:
            parts = urlsplit(address)
            self._place = parts.hostname or "", parts.port
        except ValueError as error:
            raise InvalidArgument(f"The server's address is not one such as http://127.0.0.1:8080 ({error}).") from None
        if "@" in parts.netloc or parts.query or not parts.hostname:
            raise InvalidArgument(
                "A server's address must have a host, and neither a password nor a query, since reports show it. An "
                f"API key goes in the environment variable {KEY_VARIABLE}."
            )
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._root, self._timeout = parts.path.rstrip("/").removesuffix("/v1"), timeout
        self.name, self.fragment = parts.netloc, parts.fragment
        self._key = os.environ.get(KEY_VARIABLE, "").strip()

    def error(self, what: str) -> InvalidArgument:
        """A server may quote the key that it was sent."""
        text = what.replace(self._key, "***") if self._key else what
        return InvalidArgument(f"The server at {self.name} {text:.600}")

    def request(self, path: str, body: Mapping[str, Any] | None = None, optional: bool = False) -> Any:
        """The reply's JSON, or None if the server does not have an `optional` path."""
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidArgument(f"{KEY_VARIABLE} holds a character that no API key has. Copy the key again.")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        data = None if body is None else json.dumps(body)
        try:
            with contextlib.closing(self._kind(*self._place, timeout=self._timeout)) as connection:
                connection.request("POST" if body else "GET", self._root + path, data, headers)
                reply = connection.getresponse()
                text = reply.read(_MOST_BYTES).decode(errors="replace")
        except TimeoutError:
            raise self.error(f"timed out after {self._timeout:g} s. If it is only slow, raise --timeout.") from None
        except http.client.IncompleteRead:
            raise self.error("sent a truncated reply. Look at its log.") from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise self.error(f"cannot be reached, or hung up ({error}). Check the address, and that it runs.") from None
        text = text.replace(self._key, "***") if self._key and reply.status != 200 else text
        if optional and reply.status in (404, 405, 501):
            return None
        if 300 <= reply.status < 400:
            raise self.error("redirects elsewhere, which is not followed. Give the address that really serves.")
        if reply.status != 200:
            said = " ".join(text.split())
            raise self.error(
                f"answered {path} with the status {reply.status} ({said:.200}). {_ADVICE.get(reply.status, '')}"
            )
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self.error(
                f"answered {path} with something that is truncated or is not JSON. Look at its log."
            ) from None
