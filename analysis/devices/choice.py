"""The peaks that the user chooses in place of those that a trace implies."""

import os

from torchflops.analysis.devices.device_file import read_device_file
from torchflops.analysis.devices.hardware import Hardware, known_hardware, plain_name
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath


def choose_hardware(name_or_file: StrPath) -> Hardware:
    """What `--hardware` names: a device file, a model, or a name that the driver reports."""
    text = os.fspath(name_or_file)
    if os.path.isfile(text) or text.endswith(".toml"):
        return read_device_file(text)
    exact = [each for each in known_hardware() if plain_name(text) in map(plain_name, (each.model, *each.device_names))]
    family = [each for each in known_hardware() if plain_name(text) == plain_name(each.model.split()[0])]
    if len(found := exact or family) == 1:
        return found[0]
    if found:
        raise TorchflopsError(f"{text!r} could be {' or '.join(repr(each.model) for each in found)}; name one")
    raise TorchflopsError(f"{text!r} is neither a device file nor a device that `torchflops devices` lists")
