"""The HTTP protocols that the engine speaks. Each module has `routes`; docs/server.md lists them."""
