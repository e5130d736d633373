"""Optional observers. Each sees one thing that the profiler misses, and steps aside if it cannot."""
