import sys

from realsys.cli import main

sys.exit(main())
