"""What a user asks for, as data: views, the summary, findings and comparisons."""
