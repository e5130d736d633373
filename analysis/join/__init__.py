"""From a trace to the launch table: attribute, count, classify."""
