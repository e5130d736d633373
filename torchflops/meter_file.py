"""The CSV that a meter appends to, with a row for each step. docs/meter.md says what each column means.

`own_us` is the time until the step's first backward pass began, before which a rank waits for no other's gradients.
"""

COLUMNS = (
    "step",
    "stage",
    "model_flops",
    "flops_basis",
    "step_us",
    "tflops",
    "mfu_pct",
    "tokens",
    "tokens_per_second",
    "mfu_peak_tflops",
    "mfu_withheld",
    "own_us",
    "rank",
    "world_size",
    "time",
)
