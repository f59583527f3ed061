"""A strict stand-in for Google Cloud, on this machine. No production code imports it."""
