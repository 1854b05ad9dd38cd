"""What `recommended` knows: each parameter's role in a model, and the settings for that role."""
