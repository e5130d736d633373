"""Peaks, kernel-name rules and the HTML template."""
