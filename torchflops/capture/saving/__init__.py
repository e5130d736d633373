"""From a stopped profiler to a Parquet file: first a spool of what torch exports, then the trace."""
