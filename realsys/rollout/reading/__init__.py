"""Reading datasets: a file for each kind of source, and what a row says of its prompt and images."""
