"""Watching and steering a deployed stack, through its buckets."""
