"""mlx-lm's models, for Apple's machines."""
