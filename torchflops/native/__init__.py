"""`record --native`: the cuBLAS and MKL calls of any program, from the libraries' own logs."""
