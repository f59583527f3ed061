"""Using a trained model: `trainer eval`, `trainer sample` and `trainer export`."""
