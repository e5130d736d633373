"""`bench`: GEMM experiments, recorded and analysed like any other program."""
