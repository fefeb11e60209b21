"""Running graphs quickly: plan once for a request's shapes, then run the plan often."""
