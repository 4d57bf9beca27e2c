"""`realsys report`: runs as one HTML file."""
