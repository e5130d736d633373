"""`count --device cpu`: the FLOPs of all threads, from perf's events or by counting instructions."""
