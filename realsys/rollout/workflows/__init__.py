"""The built-in workflows, and the choice of a row's workflow."""
