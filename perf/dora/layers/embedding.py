"""Embeddings get the fast, reusable norm. PEFT applies no dropout to them."""

import torch
from peft.tuners.lora import Embedding
from peft.tuners.lora.variants import DoraEmbeddingVariant
from torch import Tensor

from perf.dora.layers.adapter import Adapter, Unsupported, checked_adapter, require_frozen, sole_name
from perf.dora.layers.base import Rescaled
from perf.dora.ops.projections import Dtypes, Frozen, transposed


class FusedEmbedding(Rescaled, Embedding):
    stock = Embedding

    def own_adapter(self) -> Adapter:
        name = sole_name(self, DoraEmbeddingVariant, self.lora_embedding_A)
        adapter = checked_adapter(self, name, self.lora_embedding_A[name], self.lora_embedding_B[name], 0.0)
        if self.base().max_norm is not None:
            raise Unsupported("max_norm changes the base weight on every call")
        require_frozen(self.base().weight, adapter)
        return adapter

    def dtypes(self, given: torch.dtype, autocast: torch.dtype | None, adapter: Adapter) -> Dtypes:
        table, stored = self.base().weight.dtype, adapter.dtype  # autocast leaves the table as it is
        return Dtypes(table, stored, stored, table)

    def fast_forward(self, x: Tensor, adapter: Adapter, dtypes: Dtypes) -> Tensor:
        # The norm is of each feature over the whole vocabulary.
        gain = self.gain(Frozen(self.base().weight, transposed), adapter, dtypes)
        y = self.base()(x)
        low_rank = (gain * adapter.scaling) * (self._embed(x, adapter.a.T) @ adapter.b.T)
        # Gemma's table scales its own output. PEFT scales the adapter's too, which 0.17 did not.
        if hasattr(self, "_get_embed_scale") and (scale := self._get_embed_scale()) is not None:
            low_rank = low_rank * scale.to(low_rank.dtype)
        return (gain * y + low_rank).to(y.dtype)
