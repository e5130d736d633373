"""How a recording reaches every Python process that a command starts."""
