"""Reading a run from outside, live or ended, and the terminal view of it."""
