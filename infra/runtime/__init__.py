"""What runs in the cloud beside the trainer: the hosts' agent and the controller."""
