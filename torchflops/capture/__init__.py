"""Recording a program under torch.profiler."""
