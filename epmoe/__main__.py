import sys

from epmoe.cli.main import main

sys.exit(main())
