"""Why a FLOP count can be unknown, and what to do about it."""

from torchflops.errors import plural

NO_SHAPES = "no shapes recorded"
NO_ARGUMENTS = "no scalar arguments recorded"
LAUNCHED_EARLIER = "launched before the trace began"
LAUNCH_UNRECORDED = "launch not recorded"
NO_OPERATORS = "no operators recorded"
GRAPH_ELSEWHERE = "graph captured elsewhere"
GRAPH_UNMATCHED = "graph replay not matched"
GRAPH_AS_A_WHOLE = "graph timed as a whole"
NO_FORMULA = "a routine with no standard count"
CALL_FAILED = "a call that failed, or that MKL did not time"
UNDECODED = "code that could not be decoded"
COUNTERS_LACKING = "the counters miss some of its arithmetic"
UNKNOWN_OPERATOR = "unknown operator"
NO_MODEL = "no model count"
UNREADABLE = "shapes do not determine the work"
KERNELS_LOST = "some of the operator's kernels are missing"
UNTIMED = "the profiler did not time the kernel"
NO_KERNEL_CAPTURE = "kernel capture failed or was off"
LOOPS_ON_DATA = "a Triton kernel's loops could not be followed"
GENERATED_PRODUCT = "a product inside generated C++"
NO_EVENTS = "compiled code that leaves no event"
HALF_ON_CUDA_CORES = "16-bit arithmetic on CUDA cores"
NO_LENGTHS = "sequence lengths not recorded"
SIZES_ELSEWHERE = "sizes are not among the operator's arguments"

_COUNT = "measure it with `torchflops count`"
REMEDIES = {
    NO_SHAPES: "give record_shapes=True to the profiler or to emit_nvtx, or use `torchflops record`",
    NO_ARGUMENTS: "NVTX ranges and torch before 2.1 lack strides, padding and flags; use `torchflops record`",
    LAUNCHED_EARLIER: "call torch.cuda.synchronize() before the profiler starts, or use `torchflops record`",
    LAUNCH_UNRECORDED: "this torch's profiler misses some kinds of launch; record with a newer one",
    NO_OPERATORS: (
        "use `torchflops record`, or add ProfilerActivity.CPU, or under nsys emit_nvtx(record_shapes=True). Without "
        "PyTorch, `torchflops record --native` sizes cuBLAS's products, and `torchflops count` any kernel"
    ),
    GRAPH_AS_A_WHOLE: "give nsys --cuda-graph-trace=node, and let it see the capture",
    NO_FORMULA: "measure it with `torchflops count --device cpu`",
    CALL_FAILED: "see whether the program reports an error; `torchflops count --device cpu` counts what ran",
    UNDECODED: "it was made at run time; switch the library's JIT off, or count on a machine with perf's FLOP events",
    COUNTERS_LACKING: "`torchflops count` asks for all that we know; 4-bit and 1-bit integers are not counted",
    GRAPH_ELSEWHERE: "give a trace of its capture with --capture, or let the capture happen under `torchflops record`",
    GRAPH_UNMATCHED: "no single capture fits, or it branches; give all sizes to --capture, or use no graphs",
    UNKNOWN_OPERATOR: f"declare it with torchflops.region or register_formula, or {_COUNT}",
    NO_MODEL: f"the work depends on the data (iterative or sparse); {_COUNT}",
    UNREADABLE: f"for compiled code use `torchflops record`; else declare a torchflops.region, or {_COUNT}",
    KERNELS_LOST: "record a shorter window, and synchronise before the profiler stops",
    UNTIMED: "record again; FLOPs without their time would inflate every rate",
    NO_KERNEL_CAPTURE: "profile with ProfilerActivity.CUDA, and check that CUPTI loads and no other profiler runs",
    LOOPS_ON_DATA: f"give its FLOPs in its launch_metadata or a torchflops.region, or {_COUNT}",
    GENERATED_PRODUCT: "record once without torch.compile, or declare it with torchflops.region",
    NO_EVENTS: "use `torchflops record`, without cpp_wrapper, AOTInductor or optimize_for_inference",
    HALF_ON_CUDA_CORES: "the counters cannot tell it from moves; declare it with torchflops.region",
    NO_LENGTHS: f"profile with the engine's detailed step labels, which sum the lengths, or {_COUNT}",
    SIZES_ELSEWHERE: f"declare it with torchflops.region or register_formula, or {_COUNT}",
}


def lost_kernels_note(launches: int) -> str:
    return (
        f"{plural(launches, 'launch has', 'launches have')} no kernel: the profiler dropped kernels when its buffer "
        "filled, or it stopped before the GPU did. Record a shorter window."
    )
