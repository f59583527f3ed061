"""lm-evaluation-harness on our models. Only process 0 imports it and reads the data sets."""
