"""A function per route. Importing this package fills the table of routes."""

from opserve_service.handlers import (
    derivatives,
    exploring,
    graphs,
    open_inference,
    operators,
    passes,
    sessions,
)

__all__ = ["derivatives", "exploring", "graphs", "open_inference", "operators", "passes", "sessions"]
