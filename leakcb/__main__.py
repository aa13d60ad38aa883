import sys

from leakcb.cli import main

sys.exit(main())
