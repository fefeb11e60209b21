"""The Python client of an opserve server."""

from opserve_client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
