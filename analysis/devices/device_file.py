"""Device files: the peaks of a CPU or an unlisted GPU, in TOML."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from torchflops.analysis.devices.hardware import FP8_BLOCK_SCALED, FP16_ACCUMULATE, Hardware
from torchflops.errors import TorchflopsError
from torchflops.names import UNITS, check_precision, check_unit

_NUMBERS = ("bandwidth_gbs", "memory_gb", "sm_count", "boost_clock_mhz", "tensor_clock_mhz")
_SUSTAINED = "sustained"


def read_device_file(path: str) -> Hardware:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise TorchflopsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TorchflopsError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise TorchflopsError(f"{path}: not a TOML device file: {error}") from error
    try:
        return _hardware(document, Path(path).stem)
    except _BadEntry as bad:
        raise TorchflopsError(f"{path}, line {_line_of(bad.keys, text)}: {bad}") from None


class _BadEntry(Exception):
    def __init__(self, message: object, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


def _hardware(document: dict[str, Any], name: str) -> Hardware:
    fields: dict[str, Any] = {"model": name, "tflops": {}}
    for key, value in document.items():
        plain = key.strip().lower().replace("-", "_")
        if plain == _SUSTAINED and isinstance(value, dict):
            fields["sustained_tflops"] = {pair: peak for item in value.items() for pair, peak in _peaks(*item).items()}
        elif isinstance(value, dict):
            fields["tflops"] |= _peaks(key, value)
        elif plain in _NUMBERS:
            fields[plain] = int(_positive(value, key)) if plain == "sm_count" else _positive(value, key)
        elif plain == "name":
            fields["model"] = str(value).strip()
        elif plain == "measured" and isinstance(value, bool):
            fields["measured"] = value
        else:
            raise _BadEntry(
                f"unexpected {key} = {value!r}; the keys are name, measured, {', '.join(_NUMBERS)}, "
                f"and peaks go under [{'], ['.join(UNITS)}]",
                key,
            )
    if not fields["tflops"]:
        raise _BadEntry(f"no peaks; list them in TFLOP/s under [{'], ['.join(UNITS)}]")
    return Hardware(**fields)


def _peaks(section: str, entries: Any) -> dict[tuple[str, str], float]:
    peaks: dict[tuple[str, str], float] = {}
    keys = [section]
    try:
        unit = check_unit(section)
        for key, value in dict(entries).items():
            keys[1:] = [key]
            pair = unit, key.lower() if key.lower() in (FP16_ACCUMULATE, FP8_BLOCK_SCALED) else check_precision(key)
            if pair in peaks:
                raise _BadEntry(f"{pair[1]} is given twice", *keys)
            peaks[pair] = _positive(value, *keys)
    except (TorchflopsError, TypeError, ValueError) as error:
        raise _BadEntry(error, *keys) from None
    return peaks


def _positive(value: Any, *keys: str) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?\s*", value):
        value = float(value)
    if type(value) not in (int, float) or not 0 < value < 1e6:
        raise _BadEntry(f"{keys[-1]} must be a positive number of TFLOP/s, GB/s or MHz, not {value!r}", *keys)
    return float(value)


def _line_of(keys: tuple[str, ...], text: str) -> int:
    position = 0
    for key in keys:
        if found := re.compile(rf"^[^#\n]*?(?<!\w){re.escape(key)}[\"' ]*[\].=]", re.M).search(text, position):
            position = found.start()
    return text.count("\n", 0, position) + 1


def device_file_text(hardware: Hardware) -> str:
    lines = [f"name = {json.dumps(hardware.model)}", f"measured = {str(hardware.measured).lower()}"]
    lines += [f"{key} = {value:g}" for key in _NUMBERS if (value := getattr(hardware, key))]
    for prefix, peaks in (("", hardware.tflops), (f"{_SUSTAINED}.", hardware.sustained_tflops)):
        for unit in UNITS:
            if entries := [f"{precision} = {peak:.5g}" for (each, precision), peak in peaks.items() if each == unit]:
                lines += ["", f"[{prefix}{unit}]  # TFLOP/s", *entries]
    return "\n".join(lines) + "\n"
