"""`trainer check`: compile a job for hardware that is not here, and read what it needs."""
