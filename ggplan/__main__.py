import sys

from ggplan.cli.main import main

sys.exit(main())
