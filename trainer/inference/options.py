"""The sampling options of `trainer sample` and `trainer chat`, and of the same from Python."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from trainer.config.schema import Section

REPLY_TOKENS = 512  # the default `max_tokens` of a chat


class Sampling(Section):
    samples: PositiveInt = 1
    """The number of samples for each input."""
    temperature: NonNegativeFloat = 1.0
    """The logits are divided by it. 0 is greedy decoding."""
    top_k: NonNegativeInt = 0
    """Sample from only the k most likely tokens. 0 means all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling: keep the most likely tokens whose probabilities sum to this."""
    max_tokens: PositiveInt = 64
    """The maximum number of new tokens in a sample."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The same seed gives the same samples."""
