"""The tables that users ask for with `--by`. Each is declared once, in its own module, and listed in `catalogue`."""
