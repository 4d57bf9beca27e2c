"""`realsys replay`: training again on the rollouts that another run has saved."""
