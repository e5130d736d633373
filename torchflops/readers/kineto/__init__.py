"""Reading Kineto's Chrome-format JSON."""
