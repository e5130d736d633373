"""Lists the packages. analysis/ and cli/ install inside torchflops: at the top level they would shadow a script's own.

The links torchflops/analysis and torchflops/cli show that layout to editors and mypy. A build does not need them.
"""

from setuptools import find_packages, setup

LINKED = ("analysis", "cli")

setup(
    packages=[
        *find_packages(include=["torchflops*"], exclude=[f"torchflops.{name}*" for name in LINKED]),
        *(f"torchflops.{each}" for each in find_packages(include=[f"{name}*" for name in LINKED])),
    ],
    package_dir={"torchflops": "torchflops"} | {f"torchflops.{name}": name for name in LINKED},
)
