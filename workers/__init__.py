"""The five built-in workers, installed as the package `realsys_workers`."""
