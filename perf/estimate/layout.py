"""How a model is spread over GPUs."""

from dataclasses import dataclass

from perf.errors import InputError
from perf.workload.shape import Shape

MAX_GPUS = 2**17


@dataclass(frozen=True)
class Layout:
    num_gpus: int = 1
    tp: int = 1  # tensor parallel, with sequence parallelism
    pp: int = 1  # pipeline
    cp: int = 1  # context
    ep: int = 1  # expert
    zero: int = 0  # ZeRO's stage: 1 shards optimizer state, 2 gradients too, 3 weights too

    @property
    def replicas(self) -> int:
        """The GPUs that hold the same part of the dense weights, over which ZeRO shards."""
        return self.num_gpus // (self.tp * self.pp)

    @property
    def expert_ways(self) -> int:
        return self.ep if self.ep > 1 else self.tp

    def kinds(self) -> frozenset[str]:
        """The kinds of sharding in use."""
        used = {name.upper() for name in ("tp", "pp", "cp", "ep") if getattr(self, name) > 1}
        return frozenset(used | ({f"ZeRO-{self.zero}"} if self.zero and self.replicas > 1 else set()))

    def label(self) -> str:
        ways = [f"{name.upper()} {n}" for name in ("tp", "pp", "cp", "ep") if (n := getattr(self, name)) > 1]
        ways += [kind for kind in self.kinds() if kind.startswith("ZeRO")]
        return ", ".join([f"{self.num_gpus:,} GPU{'s' * (self.num_gpus > 1)}", *ways])

    def check(self, shape: Shape) -> None:
        for name, value in vars(self).items():
            least, most = (0, 3) if name == "zero" else (1, MAX_GPUS)
            if not least <= value <= most:
                raise InputError(
                    f"--{name.replace('_', '-')} must be from {least} to {most:,}, not {value:,}."
                )
        for product, ways in (("tp × pp × cp", self.tp * self.pp * self.cp), ("pp × ep", self.pp * self.ep)):
            if self.num_gpus % ways:
                raise InputError(
                    f"--num-gpus {self.num_gpus} is not a multiple of {product}, which is {ways}."
                )
        if not shape.blocks:
            if self.ep > 1:
                raise InputError("--ep needs the model's shape, and only its parameter count is known.")
        elif shape.heads % self.tp:
            raise InputError(f"--tp {self.tp} does not divide the model's {shape.heads} attention heads.")
        elif self.pp > len(shape.blocks):
            raise InputError(f"--pp {self.pp} exceeds the model's {len(shape.blocks)} layers.")
        elif shape.experts % self.ep:
            experts = (
                f"the model's {shape.experts} experts" if shape.experts > 1 else "a model without experts"
            )
            raise InputError(f"--ep {self.ep} does not divide {experts}.")
