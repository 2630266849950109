"""A pipeline's networks, from ONNX files or from PyTorch. Either way they take the inputs of the ONNX exports."""

from typing import Any

import diffusers
import numpy as np
import torch
import transformers

import tensorkiln as kiln
from examples.diffusion.folders import Folder


class Network:
    """Compiled at its first call, for the sizes of that call."""

    def __init__(self, folder: Folder, component: str, **options: Any) -> None:
        self._folder, self._component, self._options = folder, component, options
        self._model: kiln.Model | None = None

    def __call__(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if self._model is None:
            self._model = self._compile(inputs)
        if missing := [port.name for port in self._model.inputs if port.name not in inputs]:
            raise kiln.UnsupportedError(f"the {self._component} takes {missing}, which this example does not provide.")
        # Exports differ in their types, and in whether the timestep is a scalar or a vector.
        arrays = {port.name: inputs[port.name].numpy().astype(port.dtype, copy=False) for port in self._model.inputs}
        for port in self._model.inputs:
            if port.name == "timestep" and port.shape:
                arrays["timestep"] = np.full(1 if port.shape == (1,) else len(arrays["sample"]), arrays["timestep"])
        return {name: torch.from_numpy(array).float() for name, array in self._model.run(arrays).items()}

    def _compile(self, inputs: dict[str, torch.Tensor]) -> kiln.Model:
        if file := self._folder.onnx_model(self._component):
            return kiln.compile(file, **self._options)
        return kiln.compile(load_module(self._folder, self._component), example_inputs=inputs, **self._options)


def load_module(folder: Folder, component: str) -> torch.nn.Module:
    stored_as = "vae" if component == "vae_decoder" else component
    library = transformers if component.startswith("text_encoder") else diffusers
    kind = getattr(library, str(folder.class_name(stored_as)))
    module = kind.from_pretrained(folder.name, subfolder=folder.subfolder(stored_as)).float()
    return {"unet": _UNet, "vae_decoder": _Decoder}.get(component, _TextEncoder)(module).eval()


class _Wrapper(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module


class _TextEncoder(_Wrapper):
    def forward(self, input_ids: torch.Tensor) -> dict[str, Any]:
        return dict(self.module(input_ids, output_hidden_states=True))


class _UNet(_Wrapper):
    def forward(
        self,
        sample: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        text_embeds: torch.Tensor | None = None,
        time_ids: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        if encoder_hidden_states is None:
            return {"out_sample": self.module(sample, timestep).sample}
        added = None if text_embeds is None else {"text_embeds": text_embeds, "time_ids": time_ids}
        return {"out_sample": self.module(sample, timestep, encoder_hidden_states, added_cond_kwargs=added).sample}


class _Decoder(_Wrapper):
    def forward(self, latent_sample: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"sample": self.module.decode(latent_sample).sample}
