"""How rewards are loaded, called and spoken to."""
