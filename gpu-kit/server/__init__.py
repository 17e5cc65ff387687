"""A small streaming server around a randomly initialised Llama, which logs the true step of each token."""
