"""The frozen models that adapters are measured on: one layer, a catalog shape, or a Hugging Face model."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from perf import catalog
from perf.bench import four_bit
from perf.errors import InputError
from perf.workload.models import folder_of, linear_features, unknown_model
from perf.workload.settings import NF4, PLAIN_LOSS, Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class SingleLayer(nn.Module):
    def __init__(self, linear: nn.Linear, checkpointing: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(linear)
        self.checkpointing = checkpointing

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointing else self.body(x)


class LanguageModel(nn.Module):
    """Logits for the last `loss_tokens` positions only, as in the paper. Some losses apply the head."""

    def __init__(self, body: Any, head: nn.Linear) -> None:
        super().__init__()
        self.body, self.head, self.loss_tokens, self.applies_head = body, head, 1, True

    def forward(self, tokens: Tensor, scored: Tensor | None = None, **arguments: Tensor) -> Tensor:
        """`scored` are the positions that have a loss, where examples differ in length."""
        hidden = self.body(input_ids=tokens, use_cache=False, **arguments)[0]
        if scored is None:
            hidden = hidden[:, -self.loss_tokens :].flatten(0, 1)
        else:
            hidden = hidden.flatten(0, 1).index_select(0, scored)
        return self.head(hidden) if self.applies_head else hidden


def adaptable(model: nn.Module) -> dict[str, nn.Module]:
    """Every linear layer but the output head."""
    modules = model.get_submodule("body").named_modules(prefix="body")
    return {name: m for name, m in modules if type(m) in (nn.Linear, Conv1D) or four_bit.is_quantized(m)}


class Blueprint(ABC):
    """A model that has been looked up, with nothing allocated or downloaded yet."""

    weights = "random"
    why_random: str | None = None  # where real ones were asked for
    depth = 1

    @abstractmethod
    def build(self, workload: Workload, device: torch.device) -> nn.Module: ...

    def own_config(self) -> dict[str, Any] | None:
        """For a model whose name does not give its shape."""
        return None

    def layer_names(self) -> dict[str, int]:
        """Each with the number of blocks that it takes to reach a linear layer of that name."""
        return {}


class LinearBlueprint(Blueprint):
    def __init__(self, features: tuple[int, int]) -> None:
        self.features = features

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        linear = nn.Linear(*self.features, bias=False, device=device, dtype=DTYPES[workload.precision])
        quantize = workload.quantization == NF4
        return SingleLayer(four_bit.quantized(linear) if quantize else linear, workload.checkpointing)


class TransformerBlueprint(Blueprint):
    def __init__(self, config: Any) -> None:
        self.config, self.depth = config, config.get_text_config().num_hidden_layers

    @abstractmethod
    def random_model(self, config: Any, dtype: torch.dtype) -> LanguageModel:
        """On the default device."""

    def on_meta(self) -> LanguageModel:
        with torch.device("meta"):
            return self.random_model(copy.deepcopy(self.config), torch.float32)

    def layer_names(self) -> dict[str, int]:
        paths = [name.split(".") for name in reversed(adaptable(self.on_meta()))]
        return {path[-1]: 1 + int(next(filter(str.isdecimal, path), 0)) for path in paths}

    def config_of(self, blocks: Sequence[int]) -> Any:
        """For a model of only these blocks."""
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        for name, kinds in list(vars(text).items()):
            if name.endswith("layer_types") and kinds:
                setattr(text, name, [kinds[index] for index in blocks])
        text.num_hidden_layers = len(blocks)
        return config

    def build(self, workload: Workload, device: torch.device) -> nn.Module:
        config = self.config_of(range(workload.layers)) if workload.layers else copy.deepcopy(self.config)
        model = self.with_weights(config, workload, device)
        if workload.upcast:
            for parameter in filter(torch.is_floating_point, model.parameters()):
                parameter.data = parameter.data.float()
        model.loss_tokens = workload.loss_tokens or workload.seq_len
        model.applies_head = workload.loss == PLAIN_LOSS
        if workload.checkpointing:
            # transformers is renaming this method.
            enable = getattr(model.body, "activation_checkpointing_enable", None)
            (enable or model.body.gradient_checkpointing_enable)()
        return model

    def with_weights(self, config: Any, workload: Workload, device: torch.device) -> LanguageModel:
        quantize = workload.quantization == NF4
        with torch.device("meta") if quantize else device:
            model = self.random_model(config, DTYPES[workload.precision])
        if quantize:
            _fill_in_four_bits(model, device)
        return model


def _fill_in_four_bits(model: LanguageModel, device: torch.device) -> None:
    """From the meta device, a layer at a time: the device may not hold the model before it is quantized."""
    linears, embedding = adaptable(model), model.body.get_input_embeddings()
    tied = model.head.weight is embedding.weight
    for module in set(model.modules()) - set(linears.values()):
        module.to_empty(device=device, recurse=False)
    model.body.initialize_weights()
    model.body._init_weights(model.head)
    if tied:
        model.head.weight = embedding.weight
    for name in list(linears):
        linear = linears.pop(name).to_empty(device=device)
        model.body._init_weights(linear)
        model.set_submodule(name, four_bit.quantized(linear))


class CatalogBlueprint(TransformerBlueprint):
    def __init__(self, name: str, why_random: str | None = None) -> None:
        entry, self.why_random = catalog.models()[name], why_random
        # TOML has no null, and Mistral's default is a window.
        super().__init__(AutoConfig.for_model(entry.model_type, **{"sliding_window": None} | entry.config))

    def random_model(self, config: Any, dtype: torch.dtype) -> LanguageModel:
        # The text halves of vision-language models have no causal-LM class, so the head is added here.
        body = AutoModel.from_config(config, dtype=dtype)
        head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)
        if getattr(config, "tie_word_embeddings", False):
            head.weight = body.get_input_embeddings().weight
        return LanguageModel(body, head)


class HubBlueprint(TransformerBlueprint):
    def __init__(self, workload: Workload, config: Any) -> None:
        super().__init__(config)
        self.name, folder = workload.model, folder_of(workload.model)
        if not folder or any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
            self.weights = "pretrained"

        # Of a vision-language model only the language half is kept, as in the paper.
        kinds: list[Any] = [AutoModelForCausalLM, AutoModelForImageTextToText]
        self.loader: Any = next((kind for kind in kinds if type(config) in kind._model_mapping), None)
        if self.loader is None or config.is_encoder_decoder:
            raise InputError(f"{self.name} is a {config.model_type} model, not a causal language model.")
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        if positions and 0 < positions < workload.with_padding(longest=True).seq_len:
            raise InputError(f"{self.name} has {positions} positions; use --seq-len {positions} or less.")

    def own_config(self) -> dict[str, Any]:
        quantization = {"quantization_config": self.config.to_dict().get("quantization_config")}
        return self.config.get_text_config().to_dict() | quantization

    def random_model(self, config: Any, dtype: torch.dtype) -> LanguageModel:
        vars(config).pop("quantization_config", None)  # it describes stored weights
        return _language_half(self.loader.from_config(config, dtype=dtype, trust_remote_code=False))

    def with_weights(self, config: Any, workload: Workload, device: torch.device) -> LanguageModel:
        if self.weights == "pretrained":
            try:
                return self._pretrained(config, workload, device)
            except OSError as error:
                if folder_of(self.name) or not catalog.find(self.name):
                    raise
                self.weights, self.why_random = "random", _not_to_be_had(self.name, error)
        return super().with_weights(config, workload, device)

    def _pretrained(self, config: Any, workload: Workload, device: torch.device) -> LanguageModel:
        dtype, quantize = DTYPES[workload.precision], workload.quantization == NF4
        options = four_bit.loading_options(config, dtype, device) if quantize else {}
        with _without_load_report():
            model, report = self.loader.from_pretrained(
                str(folder_of(self.name) or self.name),
                config=config,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
        if missing := sorted(report["missing_keys"]):
            self.weights, self.why_random = "partly random", f"The weights of {self.name} lack {missing[0]}."
        for layer in filter(four_bit.is_quantized, model.modules()):
            four_bit.compute_in(layer, dtype)
        return _language_half(model).to(device)


def _language_half(model: Any) -> LanguageModel:
    return LanguageModel(model.base_model.get_decoder(), model.get_output_embeddings())


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would list the weights of every layer that is left out on purpose."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _not_to_be_had(name: str, error: Exception) -> str:
    return f"The weights of {name} cannot be had, so they are random. Hugging Face says: {_cause(error)}"


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def find_blueprint(workload: Workload) -> Blueprint:
    name, folder = workload.model, folder_of(workload.model)
    if features := linear_features(name):
        return LinearBlueprint(features)
    known = None if folder else catalog.find(name)
    if known and "/" not in name:
        return CatalogBlueprint(known)
    try:
        config = AutoConfig.from_pretrained(str(folder or name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        if known:
            return CatalogBlueprint(known, _not_to_be_had(name, error))
        if folder:
            raise InputError(f"The folder {name} has no usable config.json: {_cause(error)}") from error
        raise unknown_model(name, f"Hugging Face says: {_cause(error)}") from error
    return HubBlueprint(workload, config)
