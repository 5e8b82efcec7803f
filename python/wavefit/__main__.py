import sys

from wavefit.cli import main

sys.exit(main())
