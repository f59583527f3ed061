"""Byte-level BPE on gigatoken, which is many times faster, wherever it gives the same ids."""
