"""Adapters for other projects' environments. Each needs the extra of its name, and imports it only when it is used."""
