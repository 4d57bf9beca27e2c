"""The ways in which a version travels, a file each. `interface.py` says what a run needs of one."""
