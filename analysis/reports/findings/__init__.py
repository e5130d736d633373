"""What to change, where, and the time that it could save. Every saving is an estimate."""
