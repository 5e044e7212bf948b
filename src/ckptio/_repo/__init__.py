"""What the files in a model folder mean, and opening them."""
