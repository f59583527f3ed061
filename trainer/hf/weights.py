"""A model's weights, from either kind of source, straight into their shards."""

from collections.abc import Callable, Mapping

import jax

from trainer.checkpoint.stored_weights import StoredWeights
from trainer.distributed.cluster import Cluster
from trainer.errors import UserError
from trainer.hf.importing import Importer
from trainer.hf.source import Checkpoint, Source, open_source
from trainer.models.architecture import REFERENCE, Architecture, Weights
from trainer.models.layers import LowRank

# Gives the weights that are named, in stored order, with the types and shardings asked for.
Reader = Callable[[Mapping[str, jax.ShapeDtypeStruct]], Weights]


def agreed_source(name: str, step: int | None, cluster: Cluster) -> Source:
    """The same on every process, even if the run saves a newer checkpoint meanwhile."""
    source = open_source(name, step)
    if not isinstance(source, Checkpoint):
        return source
    chosen = cluster.gather("weights", source.step)[0]
    return source if chosen == source.step else open_source(name, chosen)


def weight_reader(source: Source, architecture: Architecture, cluster: Cluster) -> Reader:
    """Refuses damaged files, or weights of another architecture, before any is read."""
    if isinstance(source, Checkpoint):
        if source.model.options != architecture.config.options:
            own = {name: architecture.shapes[name] for name in architecture.own_weights}
            if Architecture(source.model).shapes != own:
                raise UserError(
                    f"The weights of {source.name} have other shapes than these model.options "
                    f"give. It was trained with {source.model.options}."
                )
        return _RunReader(source, cluster)
    importer = Importer(source, architecture)
    if importer.absent:
        cluster.say(f"{source.name} has no {', '.join(importer.absent)}, so those are untrained.")
    return lambda wanted: {name: importer.read(name, like) for name, like in wanted.items()}


class _RunReader:
    """A run's adapter is merged into its kernels, unless the adapter is asked for as well."""

    def __init__(self, source: Checkpoint, cluster: Cluster) -> None:
        self._stored = StoredWeights(source.run, source.step, cluster)
        config = source.run.job().lora
        self._lora = Architecture(source.model, config).lora if config else None

    def __call__(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
        factors = self._lora.factors if self._lora else {}
        adapted = {f"{layer}.kernel" for layer, (a, _) in factors.items() if a not in wanted}
        plain, weights = {}, {}
        for name, like in sorted(wanted.items(), key=lambda item: -item[1].size):
            if name in adapted:
                weights[name] = self._merged(name, like)
            elif name.startswith(REFERENCE) and not self._stored.holds(name):  # it never changed
                (weights[name],) = self._stored.read({name.removeprefix(REFERENCE): like}).values()
            else:
                plain[name] = like
        return weights | self._stored.read(plain)

    def _merged(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        lora = self._lora
        assert lora
        factors = lora.factors[name.removesuffix(".kernel")]
        *stacks, inputs, outputs = like.sharding.spec
        specs = jax.P(*stacks, inputs, None), jax.P(*stacks, None, outputs)
        thin = {
            n: jax.ShapeDtypeStruct(
                lora.shapes[n], "float32", sharding=like.sharding.update(spec=s)
            )
            for n, s in zip(factors, specs, strict=True)
        }
        found = self._stored.read(thin | {name: like.update(dtype="float32")})

        def merge(kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            return LowRank(a, b, lora.config.scale).merged_into(kernel).astype(like.dtype)

        merged = jax.jit(merge, out_shardings=like.sharding)(*(found[n] for n in (name, *factors)))
        return merged.block_until_ready()  # or several float32 kernels would be held at once
