"""The operators that may do dense arithmetic, told by name. It is better to take too many than to miss one."""

import re

_DENSE = re.compile(
    r"(aten|_?quantized|mkl|mkldnn|onednn)::\w*"
    r"(mm(?![a-z])|mv(?![a-z])|dot|matmul|(?<!bi)(?<!tri)(?<!upsample_)linear|_trilinear|conv(?!ert)|attention|rnn|lstm|gru"
    r"|linalg_(?!\w*norm)|cholesky|solve|geqrf|ormqr|fft_[cr]2|[cp]dist|euclidean)"
)


def is_dense(operator: str) -> bool:
    return bool(_DENSE.match(operator))
