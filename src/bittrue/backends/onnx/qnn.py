"""Qualcomm's Hexagon back end, which runs as an emulator where there is no device."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import onnxruntime as ort

from bittrue.errors import QuantizationError

# The emulator's default chip lacks most float kernels. This one has them, and rounds otherwise.
_CHIP_WITH_HALF_PRECISION = "57"
NEWER_CHIP = f"SoC model {_CHIP_WITH_HALF_PRECISION}, since the default chip refuses the file"


def is_installed() -> bool:
    return find_spec("onnxruntime_qnn") is not None


@cache
def _provider() -> tuple[list[Any], str]:
    import onnxruntime_qnn as qnn

    def devices() -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]

    if not devices():
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return devices(), qnn.get_qnn_htp_path()


def configure(options: Any, newer_chip: bool) -> None:
    """Put every node on the HTP, the first Q and the last DQ included, or else fail."""
    if not is_installed():
        raise QuantizationError(
            'The runtime "qnn-htp" needs Qualcomm\'s package. Run: pip install onnxruntime-qnn.'
        )
    devices, backend = _provider()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"backend_path": backend, "offload_graph_io_quantization": "0"}
    if newer_chip:
        settings["soc_model"] = _CHIP_WITH_HALF_PRECISION
    options.add_provider_for_devices(devices, settings)
