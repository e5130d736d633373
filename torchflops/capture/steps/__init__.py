"""Where a program's steps begin and end, and what its modules are called."""
