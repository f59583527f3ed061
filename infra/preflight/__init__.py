"""What `pulumi up` checks and prepares, beside infra/survey.py, before it rents anything."""
