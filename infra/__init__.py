"""Pulumi stacks that rent a pod, and what runs in the cloud beside the trainer."""

import warnings

# Google's libraries announce, on import, the end of support for each Python a year ahead.
warnings.filterwarnings("ignore", category=FutureWarning, module="google")
