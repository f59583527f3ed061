"""Conversations and preference pairs, through a chat template. Nothing here needs JAX."""
