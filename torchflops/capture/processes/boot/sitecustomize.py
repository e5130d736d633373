"""Python runs this as it starts, because `torchflops record` or `torchflops meter` put its folder on PYTHONPATH.

Any interpreter may get here, with or without torchflops, so this is written for old ones too.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_STARTS = {"TORCHFLOPS_PLAN": "torchflops.capture.processes.startup", "TORCHFLOPS_METER": "torchflops.metering.startup"}
_ASKED_FOR = [module for variable, module in _STARTS.items() if variable in os.environ]

sys.path[:] = [each for each in sys.path if each != _HERE]
if _ASKED_FOR and sys.version_info >= (3, 11):
    from importlib import import_module
    from importlib.util import module_from_spec, spec_from_file_location

    package = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    spec = spec_from_file_location("torchflops", os.path.join(package, "__init__.py"))
    if spec and spec.loader and "torchflops" not in sys.modules:
        spec.loader.exec_module(sys.modules.setdefault("torchflops", module_from_spec(spec)))

    for module in _ASKED_FOR:
        import_module(module).follow_the_plan()

# The environment's own sitecustomize takes our place. If there is none, `site` expects this ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
