"""Weights that come from elsewhere or go elsewhere: runs, and the Hugging Face format."""
