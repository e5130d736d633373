"""Peaks, kernel-name rules and templates."""

from pathlib import Path

DATA = Path(__file__).parent
