"""Files of StableHLO behind the front-end protocol: text, bytecode, portable artifacts and JAX's serialised exports."""

from __future__ import annotations

import re

from tensorkiln.frontends.formats import MLIR
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.frontends.stablehlo.exported import deserialize
from tensorkiln.frontends.stablehlo.module import functions_in, parse
from tensorkiln.frontends.stablehlo.reader import read
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.files.sources import SourceFiles


class StableHloFrontend(Frontend):
    has_signatures = True

    def __init__(self, model: SourceFiles | bytes) -> None:
        self.model = model

    def read(self, options: CompileOptions) -> Imported:
        if isinstance(files := self.model, SourceFiles):
            content, what = files.read(files.path), f"'{files.path}'"
        else:
            content, what = files, "the model given as bytes"
        content, interface = (content, None) if re.match(MLIR, content) else deserialize(content, what)
        return read(functions_in(parse(content, what, is_trusted=False)), interface, options)
