"""What Linux's files say about GPUs and their OpenCL drivers. It explains a device that OpenCL does not list."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tensorkiln import targets
from tensorkiln.targets.gpus import Vendor


class VendorInfo(NamedTuple):
    name: str
    pci_id: int
    #: Its OpenCL drivers' libraries, and the nodes under /dev that they open.
    libraries: tuple[str, ...]
    nodes: tuple[str, ...]
    package: str
    docker_option: str


MAKERS: dict[Vendor, VendorInfo] = {
    "nvidia": VendorInfo(
        "NVIDIA",
        0x10DE,
        ("libnvidia-opencl.so",),
        ("nvidiactl", "nvidia[0-9]*"),
        "NVIDIA's driver with its compute libraries (nvidia-opencl-icd on Debian)",
        "--gpus all",
    ),
    "amd": VendorInfo(
        "AMD",
        0x1002,
        ("libamdocl64.so",),
        ("kfd", "dri/renderD*"),
        "rocm-opencl-runtime, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi set",
        "--device /dev/kfd --device /dev/dri",
    ),
    "intel": VendorInfo("Intel", 0x8086, ("libigdrcl.so",), ("dri/renderD*",), "intel-opencl-icd", "--device /dev/dri"),
}

#: The PoCL on PyPI is too old for recent CPUs.
RECENT_POCL = (
    "conda-forge's `pocl-cpu`, with OCL_ICD_VENDORS set to its environment's etc/OpenCL/vendors, "
    "or a recent distribution's `pocl-opencl-icd`"
)

_LIBRARY_FOLDERS = ("usr/lib*", "usr/lib/*-linux-gnu", "usr/local/lib*", "usr/local/nvidia/lib*", "opt/rocm*/lib")
_SUBFOLDERS = ("", "intel-opencl/", "nvidia/current/", "opencl/")
_DISPLAY_CLASS = 0x03


class Problem(NamedTuple):
    subject: str
    facts: str
    remedy: str


def driver_advice() -> str:
    """How to get a first OpenCL device on this platform."""
    host = targets.host()
    if host.system == "macos":
        return "macOS brings its own driver, but a virtual machine may have no GPU. The device 'cpu' needs none."
    if host.system == "windows":
        return "Install the graphics driver from your GPU's maker, which includes OpenCL. The device 'cpu' needs none."
    return f"Install the OpenCL driver of your GPU, or for a trial on the CPU, PoCL: {RECENT_POCL}."


def problems(listed: Container[Vendor], root: Path = Path("/")) -> list[Problem]:
    """What keeps GPUs from OpenCL. `listed` are the makers of those that it does list."""
    if sys.platform != "linux":
        return []
    registered, present = _registered(root), gpus_present(root)
    found = [
        Problem(
            "driver", f"'{icd}' names '{library}', which does not exist", "Install that driver again, or remove it."
        )
        for icd, library in registered.items()
        if library.startswith("/") and not (root / library.lstrip("/")).exists()
    ]
    for vendor, maker in MAKERS.items():
        if vendor not in listed:
            found += _problems_of(maker, vendor in present, registered, root)
    return found


def gpus_present(root: Path = Path("/")) -> set[Vendor]:
    """A sandbox may hide the bus, and show only NVIDIA's nodes."""
    ids = set()
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError, ValueError):
            if int((device / "class").read_text(), 16) >> 16 == _DISPLAY_CLASS:
                ids.add(int((device / "vendor").read_text(), 16))
    if (root / "dev/nvidiactl").exists():
        ids.add(MAKERS["nvidia"].pci_id)
    return {vendor for vendor, maker in MAKERS.items() if maker.pci_id in ids}


def _problems_of(maker: VendorInfo, is_present: bool, registered: dict[Path, str], root: Path) -> Iterator[Problem]:
    library = next(_libraries(maker, root), None)
    is_registered = any(Path(named).name.startswith(maker.libraries) for named in registered.values())
    if library and not is_registered:
        icd = f"{maker.name.lower()}.icd"
        yield Problem(
            "driver",
            f"{maker.name}'s OpenCL driver is installed, as '{library}', but not registered",
            f"Write that path into a new file {_vendors_path(root) / icd}. Without root, put the file in a folder of "
            "your own, and set OCL_ICD_VENDORS to the folder.",
        )
    if not is_present:
        return
    nodes = sorted(node for pattern in maker.nodes for node in (root / "dev").glob(pattern))
    if closed := next((node for node in nodes if not os.access(node, os.R_OK | os.W_OK)), None):
        group = "render"
        with suppress(KeyError, OSError):
            group = closed.group()
        remedy = f"Join its group, with `sudo usermod -aG {group} $USER`, and log in again."
        yield Problem("permissions", f"this user may not open '{closed}', of the {maker.name} GPU", remedy)
    elif not nodes:
        remedy = f"Load its kernel module. In a container, pass it in, as with `docker run {maker.docker_option}`."
        yield Problem("permissions", f"the {maker.name} GPU has no node under /dev", remedy)
    if not library and not is_registered:
        yield Problem("driver", f"the {maker.name} GPU has no OpenCL driver", f"Install {maker.package}.")
    elif is_registered and nodes and not closed:
        remedy = f"The driver may be too old or too new for the GPU or the kernel. Install {maker.package} again."
        yield Problem("driver", f"{maker.name}'s OpenCL driver is registered, but lists no GPU", remedy)


def _libraries(maker: VendorInfo, root: Path) -> Iterator[Path]:
    searched = (folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder.startswith("/"))
    for folder in (*_LIBRARY_FOLDERS, *filter(None, (folder.strip("/") for folder in searched))):
        for pattern in (f"{folder}/{inner}{name}*" for inner in _SUBFOLDERS for name in maker.libraries):
            yield from sorted(path for path in root.glob(pattern) if path.exists())


def _vendors_path(root: Path) -> Path:
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    return Path(chosen) if chosen else root / "etc/OpenCL/vendors"


def _registered(root: Path) -> dict[Path, str]:
    """The library that each .icd file names. PyOpenCL's wheel also reads a folder of its own."""
    chosen = _vendors_path(root)
    files = [chosen] if chosen.suffix == ".icd" else sorted(chosen.glob("*.icd"))
    with suppress(ValueError):
        if (spec := find_spec("pyopencl")) and spec.origin:
            files += Path(spec.origin).parent.glob(".libs/*.icd")
    registered = {chosen: str(chosen)} if ".so" in chosen.suffixes else {}
    for file in files:
        with suppress(OSError):
            registered[file] = file.read_text(errors="replace").strip()
    return registered
