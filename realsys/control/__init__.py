"""Workers, the calls between them, and the controller that supervises them. Knows nothing of RL."""
