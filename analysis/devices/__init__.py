"""What is known of hardware: its peaks, and what its kernels' names mean."""
