"""Every kind of tokenizer behind one interface."""

from trainer.data.tokenizers.kinds import Tokenizer
from trainer.data.tokenizers.loading import load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
