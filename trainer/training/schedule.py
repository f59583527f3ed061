"""The learning rate at each step."""

import optax

from trainer.config import Job


def learning_rate_schedule(job: Job, batch: int) -> optax.Schedule:
    """A function of the step's number, from 1. The decay's length includes the warm-up."""
    config = job.optimizer
    peak, final = config.learning_rate, config.final_rate
    end = config.decay_steps or (config.decay_samples or 0) // batch or job.total_steps(batch)
    warmup = config.warmup_steps or round((config.warmup_fraction or 0) * end)
    length = max(1, end - warmup)
    if config.schedule == "constant":
        decay = optax.constant_schedule(peak)
    elif config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, length, alpha=final / peak)
    elif config.schedule == "linear":
        decay = optax.linear_schedule(peak, final, length)
    else:
        decay = optax.exponential_decay(peak, length, final / peak, end_value=final)
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(0, peak, warmup), decay], [warmup])
