"""Building the device's C++ half, and telling torch about the device."""

import ctypes
import re
import subprocess
import tempfile
import types
import zlib
from pathlib import Path

import torch

FOLDER, TORCH = Path(__file__).parent, Path(torch.__file__).parent
KEPT_WHOLE = ("convolution", "convolution_backward", "stack")
LEFT_TO_TORCH = ("_copy_from", "_fused_sdp_choice", "_efficientzerotensor")


def build():
    """Compile the library with g++, once for each version of torch and of the sources."""
    sources = b"".join(file.read_bytes() for file in sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")]))
    built = Path(tempfile.gettempdir(), f"whynan-simulator-{torch.__version__}-{zlib.crc32(sources)}.so")
    if not built.exists():
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, built.name)
            flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
            linking = ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
            subprocess.run(["g++", *flags, FOLDER / "device.cpp", "-o", output, *linking], check=True)
            output.replace(built)
    return built


library = ctypes.CDLL(build())
library.take_counts.restype = ctypes.c_char_p
library.get_switch.restype = ctypes.c_bool
generator = torch.Generator()


def register():
    library.start(ctypes.c_void_p(generator._cdata))
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", device_module())
    torch.utils.generate_methods_for_privateuse1_backend()
    for op in filter(has_its_own_kernel, torch._C._dispatch_get_all_op_names()):
        library.use_cpu_kernel(op.encode())
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        for op in autocast_list(policy):
            library.autocast_op(op.encode(), policy == "LOWER_PRECISION_FP")


def device_module():
    """Return `torch.sim`, which has the part of `torch.cuda` that torch and whynan call."""
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: torch.accelerator.device_index(0),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        is_current_stream_capturing=lambda: library.get_switch(b"capturing"),
        get_amp_supported_dtype=lambda: [torch.float16],
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
    )
    return module


def has_its_own_kernel(op):
    """Return whether an op is one kernel on CUDA. Torch would otherwise take it apart for a new device."""
    namespace, _, overload = op.partition("::")
    name = overload.partition(".")[0]
    if namespace != "aten" or name in LEFT_TO_TORCH:
        return False

    def has(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(op, key)

    is_list_op = name.startswith("_foreach_") and not overload.endswith("out")
    return is_list_op or name in KEPT_WHOLE or (has("CPU") and not has("CompositeImplicitAutograd"))


def autocast_list(policy):
    """Return the ops that CUDA's autocast treats by `policy`, from torch's own header."""
    header = (TORCH / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    listed = re.search(rf"AT_FORALL_{policy}\(_\).*", header)[0]
    return ["aten::" + op.replace(", ", ".") for op in re.findall(r" _\(([\w, ]+)\)", listed)]
