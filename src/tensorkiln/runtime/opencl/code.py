"""A kernel's OpenCL C, as the compiler writes it and as an artifact holds it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from xxhash import xxh3_128_hexdigest

#: The name of the function in each kernel's own text.
ENTRY = "kiln_kernel"
#: It follows each pragma and definition in front of that function, and appears nowhere in the function itself.
PARAGRAPH = b"\n\n"

#: Some drivers print their warnings.
LANGUAGE = "-cl-std=CL1.2 -w"
EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"

_MAX_LOG_LINES = 12


@dataclass(frozen=True)
class KernelCode:
    symbol: str
    text: bytes
    #: What the artifact holds for this device, if anything: a bundle, or else this text's own program.
    binary: bytes = b""
    is_bundled: bool = False

    @cached_property
    def name(self) -> str:
        """Of its function in a bundle. Equal texts have the same, whatever model they come from."""
        return f"kiln_{xxh3_128_hexdigest(self.text)}"


def excerpt(log: str) -> str:
    """The start of a compiler's output, indented on lines of its own."""
    return "".join(f"\n  {line[:200]}" for line in log.strip().splitlines()[:_MAX_LOG_LINES])
