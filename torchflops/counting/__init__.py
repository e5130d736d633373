"""`count`: FLOPs from hardware counters, through Nsight Compute."""
