"""Who may call the server. A page in the user's browser can reach a port on loopback too."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.requests import Request

from bytegate.serving.errors import HttpError


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(repr=False)
    hosts: Collection[str]
    origins: Collection[str]

    def check_address(self, request: Request) -> None:
        """Refuses a page of another origin, and one that has pointed its own name at this address."""
        local, port = request.scope.get("server") or ("", None)
        if port and not (self.api_key or is_loopback(local)):
            raise HttpError(403, "key_required", "This server has no API key, so it serves only on loopback.")
        host = request.headers.get("host", "").lower()
        name = (host if host.endswith("]") else host.rpartition(":")[0] or host).strip("[]")
        if not (is_loopback(name) or name in self.hosts or name == local):
            fix = "use its address, or allow that name with --allow-host or hosts="
            raise HttpError(403, "foreign_host", f"This server is not {name[:100]!r}: {fix}.")
        origin = request.headers.get("origin", f"http://{host}").lower()
        if not (origin.partition("://")[2] == host or origin in self.origins or "*" in self.origins):
            fix = "allow that origin with --allow-origin or origins="
            raise HttpError(
                403, "foreign_origin", f"Pages of {origin[:100]!r} may not call this server: {fix}."
            )

    def check_key(self, request: Request) -> None:
        if not self.api_key:
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(key.encode(), self.api_key.encode()) for key in keys):
            fix = "send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise HttpError(401, "invalid_api_key", f"The API key is wrong: {fix}.")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
