"""Files to batches: readers, tokenizers, the token store and the feed. Nothing here uses JAX."""
