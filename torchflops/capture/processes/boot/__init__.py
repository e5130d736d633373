"""The folder that `record` puts on PYTHONPATH."""
