"""`watch`: what the GPUs do, read from outside the program."""
