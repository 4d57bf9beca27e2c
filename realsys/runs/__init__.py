"""What a run's controller process does: checks, the run folder, starting the workers and monitoring them."""
