"""What `meshpod init` does: files, state and stacks, then a look at what is missing."""
