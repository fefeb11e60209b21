"""From a request to its result: stages, cached plans, and derivatives at a point. Devices plug in."""
