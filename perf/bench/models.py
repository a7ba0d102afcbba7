"""The frozen models that adapters are measured on: one layer, a catalog shape, or a Hugging Face model."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from perf import catalog
from perf.errors import InputError
from perf.spec.models import folder_of, linear_features, unknown_model
from perf.spec.workload import Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class SingleLayer(nn.Module):
    def __init__(self, linear: nn.Linear, checkpointing: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(linear)
        self.checkpointing = checkpointing

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointing else self.body(x)


class LanguageModel(nn.Module):
    """Logits for the last `loss_tokens` positions only, as in the paper."""

    def __init__(self, body: Any, head: nn.Module, loss_tokens: int) -> None:
        super().__init__()
        self.body, self.head, self.loss_tokens = body, head, loss_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.body(input_ids=tokens, use_cache=False)[0]
        return self.head(hidden[:, -self.loss_tokens :].flatten(0, 1))


def adaptable(model: nn.Module) -> dict[str, nn.Module]:
    """Every linear layer but the output head."""
    modules = model.get_submodule("body").named_modules(prefix="body")
    return {name: module for name, module in modules if type(module) in (nn.Linear, Conv1D)}


class Blueprint(ABC):
    """A model that has been looked up, with nothing allocated or downloaded yet."""

    weights = "random"

    @abstractmethod
    def build(self, workload: Workload, device: torch.device) -> nn.Module: ...

    def own_config(self) -> dict[str, Any] | None:
        """For a model whose name does not give its shape."""
        return None


class LinearBlueprint(Blueprint):
    def __init__(self, features: tuple[int, int]) -> None:
        self.features = features

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        linear = nn.Linear(*self.features, bias=False, device=device, dtype=DTYPES[workload.precision])
        return SingleLayer(linear, workload.checkpointing)


class TransformerBlueprint(Blueprint):
    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def parts(self, config: Any, dtype: torch.dtype, device: torch.device) -> tuple[Any, nn.Module]:
        """The decoder and the output head."""

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        config = copy.deepcopy(self.config)
        if workload.layers:
            text = config.get_text_config()
            for name, kinds in list(vars(text).items()):
                if name.endswith("layer_types") and kinds:
                    setattr(text, name, kinds[: workload.layers])
            text.num_hidden_layers = workload.layers
        body, head = self.parts(config, DTYPES[workload.precision], device)
        if workload.checkpointing:
            # transformers is renaming this method.
            enable = (
                getattr(body, "activation_checkpointing_enable", None) or body.gradient_checkpointing_enable
            )
            enable()
        return LanguageModel(body, head, workload.loss_tokens or workload.seq_len)


class CatalogBlueprint(TransformerBlueprint):
    def parts(self, config: Any, dtype: torch.dtype, device: torch.device) -> tuple[Any, nn.Module]:
        # The text halves of vision-language models have no causal-LM class, so the head is added here.
        with device:
            body = AutoModel.from_config(config, dtype=dtype)
            head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)
        if getattr(config, "tie_word_embeddings", False):
            head.weight = body.get_input_embeddings().weight
        return body, head


class HubBlueprint(TransformerBlueprint):
    def __init__(self, workload: Workload) -> None:
        folder = folder_of(workload.model)
        self.location = str(folder or workload.model)
        super().__init__(self._read_config(workload.model))
        if not folder or any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
            self.weights = "pretrained"

        # Of a vision-language model only the language half is kept, as in the paper.
        kinds: list[Any] = [AutoModelForCausalLM, AutoModelForImageTextToText]
        self.loader: Any = next((kind for kind in kinds if type(self.config) in kind._model_mapping), None)
        if self.loader is None or self.config.is_encoder_decoder:
            raise InputError(
                f"{workload.model} is a {self.config.model_type} model, not a causal language model."
            )
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if positions and 0 < positions < workload.seq_len:
            raise InputError(
                f"{workload.model} has {positions} positions; use --seq-len {positions} or less."
            )

    def own_config(self) -> dict[str, Any] | None:
        return self.config.get_text_config().to_dict()

    def _read_config(self, name: str) -> Any:
        try:
            return AutoConfig.from_pretrained(self.location, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            if folder_of(name):
                raise InputError(f"The folder {name} has no usable config.json: {cause}") from error
            raise unknown_model(name, f"Hugging Face says: {cause}") from error

    def parts(self, config: Any, dtype: torch.dtype, device: torch.device) -> tuple[Any, nn.Module]:
        model: Any
        if self.weights == "random":
            with device:
                model = self.loader.from_config(config, dtype=dtype, trust_remote_code=False)
        else:
            model = self.loader.from_pretrained(
                self.location, config=config, dtype=dtype, trust_remote_code=False
            )
        return model.base_model.get_decoder().to(device), model.get_output_embeddings().to(device)


def find_blueprint(workload: Workload) -> Blueprint:
    if features := linear_features(workload.model):
        return LinearBlueprint(features)
    if entry := catalog.models().get(workload.model):
        return CatalogBlueprint(AutoConfig.for_model(entry.model_type, **entry.config))
    return HubBlueprint(workload)
