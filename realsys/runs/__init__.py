"""A run's config, folder and life."""
