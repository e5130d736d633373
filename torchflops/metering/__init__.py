"""The FLOPs and the time of every step of a long run, with no profiler."""
