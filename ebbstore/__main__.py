import sys

from ebbstore.cli import main

sys.exit(main())
