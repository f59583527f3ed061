"""How a job is spread over devices and processes."""
