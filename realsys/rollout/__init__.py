"""From a dataset's row to a scored group of episodes."""
