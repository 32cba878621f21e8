"""The answer to whether a job compiles, fits and is sharded well. JAX loads only in the compiler's process."""

import re
from dataclasses import replace

from llmtrain.presets.errors import UserError, first_line
from llmtrain.presets.hardware import Topology
from llmtrain.presets.schema import Config
from llmtrain.trainer.aot.isolation import run_isolated
from llmtrain.trainer.aot.report import CompileReport

RESHARDING = re.compile(r"Involuntary full rematerialization.*", re.IGNORECASE)
RESHARDING_FIELDS = {
    "shape": r"= (\w+\[[\d,]*\])",
    "from": r"sharding (\{.*?\}) to",
    "to": r" to (\{.*?\}) ",
    "operation": r'op_name="(.*?)"',
}


def check_compile(config: Config, topology: Topology, attached: bool = False) -> CompileReport:
    """`attached` means this machine's own accelerators."""
    report, log = run_isolated(_compile, config, topology, attached)
    if not report:
        return CompileReport(str(topology), "unknown", ok=False, error=_last_words(log))
    return replace(report, resharding=read_resharding(log))


def attached_devices(wanted: int) -> tuple[int, str]:
    """The count and kind of the devices here. Another process asks, so that this one holds none of their memory."""
    found, log = run_isolated(_attached_devices, wanted)
    if not found:
        raise UserError(f"JAX could not start on this machine's devices: {_last_words(log)} Give --topology.")
    return found


def read_resharding(log: str) -> list[dict[str, str]]:
    """Each place where the partitioner found no way between two layouts but to give every device the whole tensor."""
    places = []
    for warning in RESHARDING.findall(log):
        place = {}
        for name, pattern in RESHARDING_FIELDS.items():
            found = re.search(pattern, warning)
            place[name] = found[1] if found else ""
        if place not in places:
            places.append(place)
    return places


def _last_words(log: str) -> str:
    fatal = re.search(r"^F\d{4} .*?\] (.*)", log, re.MULTILINE)
    return fatal[1] if fatal else "the compiler's process was killed, perhaps because this machine ran out of memory."


def _compile(config: Config, topology: Topology, attached: bool) -> CompileReport:
    from llmtrain.trainer.aot.compiler import compile_and_report

    try:
        return compile_and_report(config, topology, attached)
    except UserError:
        raise
    except Exception as error:  # for example, from a plugin that cannot load or cannot describe these devices
        return CompileReport(str(topology), "unknown", ok=False, error=first_line(error))


def _attached_devices(wanted: int) -> tuple[int, str]:
    from llmtrain.trainer.runtime.devices import local_devices

    return local_devices(wanted)
