"""Trace in, tables out. Nothing here imports torch."""
