"""What is said of a metered run, as data."""
