"""The policy pack. Its rules are infra/policy/rules.py in the meshpod package."""

from pathlib import Path

from infra.policy.pack import serve

serve(Path(__file__).parent)
