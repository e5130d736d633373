"""A metered run as text, a plot and a page."""
