"""From the rows that a meter wrote to a job's steps, its slow stretches and its slow ranks."""
