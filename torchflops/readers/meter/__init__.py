"""The CSV files that a meter writes. They hold steps and no events, so they make no trace."""
