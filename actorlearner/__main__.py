import sys

from actorlearner.cli import main

sys.exit(main())
