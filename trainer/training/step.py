"""The compiled programs of a job. `trainer run` executes them and `trainer check` measures them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.config.compiler_options import OptionValue
from trainer.config.hardware import Accelerator
from trainer.config.job import Job
from trainer.errors import UserError
from trainer.models.architecture import Architecture, Batch, Weights
from trainer.models.context import Context
from trainer.objectives import LossTerm, create_objective
from trainer.parallel.layout import AXES, Layout
from trainer.parallel.sharding import Rules, split_batch
from trainer.training import compiler_options, optimizer
from trainer.training.schedule import learning_rate_at
from trainer.training.state import State, StatePlan

Metrics = dict[str, jax.Array]
Part = tuple[Batch, jax.Array]  # some sequences, and a dropout key for each

_STEPS_BEFORE_DOUBLING_SCALE = 1000
# What the trainer itself logs beside an objective's metrics.
_RESERVED = {
    "loss",
    "gradient_norm",
    "learning_rate",
    "loss_scale",
    "healthy",
    "stop_flag",
    "event",
}
_RESERVED |= {"step", "time", "step_seconds", "tokens_per_second", "mfu", "peak_bytes"}
_RESERVED |= {"seconds_left", "perplexity", "tokens", "rows"}


class TermSums(NamedTuple):
    """A term of the loss over some examples. The means are the other sums over `total`."""

    loss: jax.Array
    total: jax.Array
    metrics: Metrics


class Program:
    def __init__(
        self, job: Job, layout: Layout, accelerator: Accelerator, devices: Sequence[Any]
    ) -> None:
        self.job, self.layout, self.accelerator = job, layout, accelerator
        self.rules = Rules.create(job, layout, devices)
        self.context = Context.create(job, self.rules, accelerator)
        self.architecture = Architecture(job.model, job.lora)
        self.objective = create_objective(job)
        self.states = StatePlan(job, self.architecture, self.rules)
        self.batch_sharding = self.rules.sharding("batch")
        # Each host passes a save/stop flag per device into the step, which returns the maximum.
        self.stop_flag_sharding = jax.NamedSharding(self.rules.mesh, jax.P(AXES))

    def abstract_batch(self) -> dict[str, jax.ShapeDtypeStruct]:
        size, sharding = self.layout.batch, self.batch_sharding
        return {
            name: jax.ShapeDtypeStruct((size, *shape), dtype, sharding=sharding)
            for name, (shape, dtype) in self.objective.shapes().items()
        }

    def compile(self, lowered: jax.stages.Lowered, **fixed: OptionValue) -> jax.stages.Compiled:
        if self.rules.mesh.devices.flat[0].platform != self.accelerator.platform:
            return lowered.compile()  # CPU devices stand in
        given, accelerator = self.job.compiler_options, self.accelerator
        defaults = compiler_options.default_options(accelerator, self.layout)
        options = compiler_options.job_options(given, defaults, accelerator)
        return compiler_options.compile_with(lowered, {**options, **fixed}, {**defaults, **fixed})

    def lower_train_step(self) -> jax.stages.Lowered:
        """(state, batch, stop_flags) -> (state, metrics). The old state's memory is reused."""
        shardings = self.states.shardings(), self.rules.sharding()
        stop_flags = jax.ShapeDtypeStruct(
            (self.layout.devices,), "int32", sharding=self.stop_flag_sharding
        )
        step = jax.jit(self._train_step, out_shardings=shardings, donate_argnums=0)
        return step.lower(self.states.abstract(), self.abstract_batch(), stop_flags)

    def lower_eval_step(self) -> jax.stages.Lowered:
        """(weights, batch) -> the `TermSums` of each term of the loss."""
        step = jax.jit(self._eval_step, out_shardings=self.rules.sharding())
        return step.lower(self.states.abstract_weights(), self.abstract_batch())

    def loss_and_gradients(
        self, weights: Weights, batch: Batch, step: jax.Array, scale: jax.Array | float = 1.0
    ) -> tuple[Metrics, Weights]:
        """The batch's mean loss and metrics, and the trainable weights' gradients times `scale`."""
        totals = {term: jnp.maximum(n, 1) for term, n in self.objective.totals(batch).items()}
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.job.seed), 1), step)
        keys = self.rules.constrain(jax.random.split(key, self.layout.batch), "batch")

        def scaled_loss(trainable: Weights, part: Part, context: Context) -> tuple[Any, Any]:
            auxiliary: Metrics = {}
            counts: Metrics = {}
            context = dataclasses.replace(
                context,
                keys=part[1],
                auxiliary_losses=auxiliary,
                counts=counts,
                z_loss=self.job.z_loss,
            )
            terms = self._loss_terms(weights | trainable, part[0], context)
            losses = [(name, term.loss / totals[name]) for name, term in terms.items()]
            losses += [(name, loss / self.layout.batch) for name, loss in auxiliary.items()]
            metrics = [(f"{name}_loss", loss) for name, loss in losses if len(losses) > 1]
            for name, term in terms.items():
                metrics += [(key, value / totals[name]) for key, value in term.metrics.items()]
            self._check_names([*(name for name, _ in metrics), *_extremes(counts)])
            return scale * sum((loss for _, loss in losses), jnp.zeros(())), (dict(metrics), counts)

        def accumulate(sequences: Part, context: Context) -> Any:
            def one_pass(part: Part) -> Any:
                with context.matmul_precision():
                    differentiate = jax.value_and_grad(scaled_loss, has_aux=True)
                    values, gradients = differentiate(self.states.trainable(weights), part, context)
                axes = self.architecture.axes
                return values, {n: self.rules.constrain(g, *axes[n]) for n, g in gradients.items()}

            return _sum_over_microbatches(one_pass, sequences, context.rules)

        replicas = self.layout.size("replica")
        if replicas == 1 or self.layout.microbatches == 1:
            sums = accumulate((batch, keys), self.context)
        else:
            # Each replica accumulates alone. Otherwise XLA all-reduces after every microbatch.
            one_replica = functools.partial(accumulate, context=self.context.within("replica"))
            shares = jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:]), (batch, keys))
            sums = jax.vmap(one_replica, spmd_axis_name="replica")(shares)
            sums = jax.tree.map(lambda x: x.sum(axis=0), sums)
        (loss, (metrics, counts)), gradients = sums
        return metrics | _extremes(counts) | {"loss": loss / scale}, gradients

    def _check_names(self, metrics: list[str]) -> None:
        uses = collections.Counter([*_RESERVED, *metrics])
        if twice := [name for name, count in uses.items() if count > 1]:
            raise UserError(f"{twice[0]} would be logged twice. Rename your metric or loss.")
        if self.job.z_loss and "z_loss" not in metrics:
            raise UserError(
                f"objective={self.job.objective} has no z-loss. Set z_loss=0, or build its loss "
                "with trainer.objectives.token_term."
            )

    def _train_step(
        self, state: State, batch: Batch, stop_flags: jax.Array
    ) -> tuple[State, Metrics]:
        scaled = self.job.precision == "float16"
        scale = state["loss_scale"] if scaled else 1.0
        metrics, gradients = self.loss_and_gradients(state["weights"], batch, state["step"], scale)
        gradients = {n: self._as_optimizer_shards(n, g) / scale for n, g in gradients.items()}
        loss, norm = metrics["loss"], optax.tree.norm(gradients)
        rate = jnp.float32(learning_rate_at(self.job, self.layout.batch, state["step"] + 1, jnp))

        slots = state["optimizer"]
        if self.job.optimizer.offload:
            slots = jax.device_put(slots, self.states.shardings(offloaded=False)["optimizer"])
        before = self.states.trainable(state["weights"]), slots
        trained, slots = self._update(*before, gradients, state["updates"], rate)

        state = {**state, "step": state["step"] + 1}
        applied, healthy = jnp.bool(True), jnp.isfinite(loss) & jnp.isfinite(norm)
        if scaled:  # a lower scale may cure the gradient's overflow, but never the loss's
            applied = healthy
            healthy |= jnp.isfinite(loss) & (state["loss_scale"] > 1)
            trained, slots = optax.tree.where(applied, (trained, slots), before)
            state = _adjust_loss_scale(state, applied)
        state = {
            **state,
            "weights": state["weights"] | trained,
            "optimizer": slots,
            "updates": state["updates"] + applied,
        }
        metrics |= {
            "gradient_norm": norm,
            "learning_rate": rate,
            "healthy": healthy,
            "stop_flag": stop_flags.max(),
        }
        return state, metrics | ({"loss_scale": state["loss_scale"]} if scaled else {})

    def _update(
        self,
        weights: Weights,
        slots: optimizer.Slots,
        gradients: Weights,
        updates: jax.Array,
        rate: jax.Array,
    ) -> tuple[Weights, optimizer.Slots]:
        transformation = self.states.transformation(rate)
        weights = {name: self._as_optimizer_shards(name, w) for name, w in weights.items()}
        state = optimizer.from_slots(transformation.init(weights), slots, updates)
        changes, state = transformation.update(gradients, state, weights)
        return optax.tree.add(weights, changes), optimizer.to_slots(state)

    def _eval_step(self, weights: Weights, batch: Batch) -> dict[str, TermSums]:
        def one_pass(part: Batch) -> dict[str, TermSums]:
            with self.context.matmul_precision():
                terms = self._loss_terms(weights, part, self.context)
            totals = self.objective.totals(part)
            return {n: TermSums(t.loss, totals[n], dict(t.metrics)) for n, t in terms.items()}

        return _sum_over_microbatches(one_pass, batch, self.rules)

    def _loss_terms(self, weights: Weights, batch: Batch, context: Context) -> dict[str, LossTerm]:
        if self.objective.uses_reference:
            context = dataclasses.replace(context, reference=self.architecture.reference(weights))
        terms = self.objective.loss_terms(self.architecture.model(weights), batch, context)
        objective = f"objective={self.job.objective}"
        if not isinstance(terms, dict) or not all(isinstance(t, LossTerm) for t in terms.values()):
            raise UserError(f'loss_terms of {objective} must return {{"NAME": LossTerm(...)}}.')
        for name, term in terms.items():
            if name not in self.objective.totals(batch):
                raise UserError(f"{objective} has no total for its term {name}. Add one in totals.")
            if any(jnp.ndim(value) for value in (term.loss, *term.metrics.values())):
                raise UserError(f"The term {name} of {objective} must hold sums, not arrays.")
        return terms

    def _as_optimizer_shards(self, name: str, array: jax.Array) -> jax.Array:
        sharding = self.rules.optimizer_sharding(self.architecture.axes[name], array.shape)
        return jax.lax.with_sharding_constraint(array, sharding)


def _extremes(counts: Metrics) -> Metrics:
    metrics: Metrics = {}
    for name, bins in counts.items():
        shares = bins / jnp.maximum(bins.mean(axis=1, keepdims=True), 1e-9)
        metrics |= {f"{name}_max": shares.max(), f"{name}_min": shares.min()}
    return metrics


def _sum_over_microbatches(one_pass: Callable[[Any], Any], batch: Any, rules: Rules) -> Any:
    """Gradient accumulation, when `one_pass` returns gradients."""
    count = rules.layout.microbatches
    if count == 1 or rules.layout.size("stage") > 1:  # a pipeline cuts its own
        return one_pass(batch)

    def add(total: Any, part: Any) -> tuple[Any, None]:
        return optax.tree.add(total, traced(part)), None

    traced = jax.jit(one_pass)  # so that finding the result's shape costs no second trace
    parts = jax.tree.map(lambda x: rules.constrain(split_batch(x, count), None, "batch"), batch)
    shapes = jax.eval_shape(traced, jax.tree.map(lambda x: x[0], parts))
    return jax.lax.scan(add, jax.tree.map(lambda x: jnp.zeros(x.shape), shapes), parts)[0]


def _adjust_loss_scale(state: State, applied: jax.Array) -> State:
    streak = jnp.where(applied, state["steps_at_scale"] + 1, 0)
    factor = jnp.where(applied, jnp.where(streak == _STEPS_BEFORE_DOUBLING_SCALE, 2.0, 1.0), 0.5)
    return {
        **state,
        "loss_scale": jnp.maximum(state["loss_scale"] * factor, 1.0),
        "steps_at_scale": streak % _STEPS_BEFORE_DOUBLING_SCALE,
    }
