import sys

from epmoe.experiments.cli import main

sys.exit(main())
